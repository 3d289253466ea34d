"""Sums along a row of any length. One float32 would stop growing, or drift, in a long one."""

from collections.abc import Iterator

from rlens_tvm.backends.cpu.code import Code, Index, Vector

_RUN = 64  # steps that are summed in float32; a longer sum adds such runs in float64


class Sums:
    def __init__(self, code: Code, count: int) -> None:
        self._code, self.cells = code, [code.cell(code.constant(0)) for _ in range(count)]

    @property
    def values(self) -> list[Vector]:
        return [cell.value for cell in self.cells]

    def along(self, total: int, step: int) -> Iterator[tuple[Index, int]]:
        """Like `Code.tiles`. The caller adds to `cells` in each turn."""
        code, zero = self._code, self._code.constant(0)
        if total <= 16 * _RUN * code.lanes:
            yield from code.tiles(total, step)
            return
        wide = [code.cell(code.as_double(zero)) for _ in self.cells]
        for start, length in code.tiles(total, _RUN * step):
            yield from ((start + within, size) for within, size in code.tiles(length, step))
            for cell, whole in zip(self.cells, wide, strict=True):
                code.assign(whole, whole.value + code.as_double(cell.value))
                code.assign(cell, zero)
        for cell, whole in zip(self.cells, wide, strict=True):
            code.assign(cell, code.as_float(whole.value))
