"""Brings rows of an image into channels-last order, padded and widened, and takes results back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy
from rlens_tvm.backends.cpu.templates.window import Axis
from rlens_tvm.ir.dtypes import FLOAT32, DType
from rlens_tvm.ops.conv2d import Conv2d


class Image(NamedTuple):
    """Element (y, x, c) is at `start + y * row + x * pixel + c * channel`."""

    start: Pointer
    row: int
    pixel: int
    channel: int = 1

    def moved(self, y: Index = 0, x: Index = 0, c: Index = 0) -> "Image":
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


def pixel_pitch(channels: int, dtype: DType = FLOAT32) -> int:
    """The distance between pixels in scratch; multiples of 512 bytes would share few cache sets."""
    return channels + 64 // dtype.nbytes if channels * dtype.nbytes % 512 == 0 else channels


def claim_band(code: Code, rows: int, width: int, pitch: int, dtype: DType = FLOAT32) -> Image:
    return Image(code.scratch(rows * width * pitch, dtype), width * pitch, pitch)


def claim_turned(code: Code, w: Conv2d, rows: int, pitch: int) -> Image | None:
    """Where tiles put an NCHW output, channels last."""
    dtype = FLOAT32 if w.out.is_float else w.out
    return claim_band(code, rows, w.OW, pitch, dtype) if w.layout == "nchw" else None


def filter_rows(code: Code, w: Conv2d, y: Index) -> tuple[Index, Index]:
    """The first of those that meet the image for an output row, and how many do."""
    top, gap = code.let(y * w.stride[0] - w.pad[0]), w.dilation[0]
    first = code.divide(code.maximum(-top, 0) + gap - 1, gap)[0]
    end = code.minimum(code.divide(code.maximum(w.H - top, 0) + gap - 1, gap)[0], w.R)
    return first, end - first


def part_width(filters: int, split: int, nr: int) -> int:
    return round_up(ceil_div(filters, split), nr)


@contextmanager
def share_parts(
    code: Code, arguments: Arguments, tasks: int, filters: int, width: int
) -> Iterator[tuple[Index, Index, Index]]:
    """Shares out each task for each part of the filters. Yields it, the first filter and how many.

    The parts are the outer loop, so that a thread reads few of the weights.
    """
    with code.share(ceil_div(filters, width) * tasks, arguments) as number:
        if filters <= width:
            yield number, 0, filters
            return
        part, task = code.divide(number, tasks)
        yield code.let(task), part * width, code.minimum(width, filters - part * width)


def stage(
    code: Code,
    w: Conv2d,
    to: Image,
    source: Image,
    top: Index,
    rows: Index,
    channels: int,
    shift: int = 0,
    zero: Vector = None,
) -> None:
    """Fills `rows` rows of `to` from padded row `top` on. `to` is at least the padded width.

    Pixels beyond the last window count as padding.
    """
    height, width = (axis.read for axis in (Axis.down(w), Axis.across(w)))
    left, right = w.pad[1], to.row // to.pixel - w.pad[1] - width
    with code.loop(rows) as row:
        y = code.let(top + row - w.pad[0])
        line = to.moved(row)
        for inside in code.cases(code.all(width > 0, y >= 0, y < height)):
            if inside:
                copy(
                    code, line.moved(x=left).pixels, source.moved(y).pixels, width, channels, shift
                )
            margins = [(0, left), (left + width, right)] if inside else [(0, left + width + right)]
            for x, count in margins:
                clear(code, line.moved(x=x).pixels, 1, count * to.pixel, zero)
