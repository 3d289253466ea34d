"""Brings rows of an image into channels-last order, padded and widened, and takes results back."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy
from rlens_tvm.ops.conv2d import Conv2d

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer


class Image(NamedTuple):
    """Element (y, x, c) is at `start + y * row + x * pixel + c * channel`."""

    start: Pointer
    row: int
    pixel: int
    channel: int = 1

    def moved(self, y: Index = 0, x: Index = 0, c: Index = 0) -> Image:
        return self._replace(start=self.start + (y * self.row + x * self.pixel + c * self.channel))

    @property
    def pixels(self) -> Block:
        """Pixels by channels."""
        return Block(self.start, self.pixel, self.channel)


def _image(w: Conv2d, tensor: Pointer, item: Index, c: int, height: int, width: int) -> Image:
    start = tensor + item * (c * height * width)
    if w.layout == "nhwc" or c == 1:
        return Image(start, width * c, c)
    return Image(start, width, 1, height * width)


def input_image(w: Conv2d, arguments: Arguments, item: Index) -> Image:
    return _image(w, arguments.tensors[0], item, w.C, w.H, w.W)


def output_image(w: Conv2d, arguments: Arguments, item: Index) -> Image:
    return _image(w, arguments.tensors[-1], item, w.K, w.OH, w.OW)


def channel_bias(arguments: Arguments, channel: Index) -> Block | None:
    return None if arguments.bias is None else Block(arguments.bias + channel, 0)


def residual_image(arguments: Arguments, out: Image) -> Image | None:
    if arguments.residual is None:
        return None
    return out._replace(start=arguments.residual + out.start.offset)


def pixel_pitch(channels: int) -> int:
    """The distance between pixels in scratch; multiples of 128 would share few cache sets."""
    return channels + 16 if channels % 128 == 0 else channels


def claim_band(code: Code, rows: int, width: int, pitch: int) -> Image:
    return Image(code.scratch(rows * width * pitch), width * pitch, pitch)


def stage(
    code: Code, w: Conv2d, to: Image, source: Image, top: Index, rows: Index, channels: int
) -> None:
    """Fills `rows` rows of `to` from padded row `top` on. `to` is at least the padded width."""
    left, right = w.pad[1], to.row // to.pixel - w.pad[1] - w.W
    with code.loop(rows) as row:
        y = code.let(top + row - w.pad[0])
        line = to.moved(row)
        for inside in code.cases(code.all(y >= 0, y < w.H)):
            if inside:
                copy(code, line.moved(x=left).pixels, source.moved(y).pixels, w.W, channels)
            margins = [(0, left), (left + w.W, right)] if inside else [(0, left + w.W + right)]
            for x, count in margins:
                clear(code, line.moved(x=x).pixels, 1, count * to.pixel)
