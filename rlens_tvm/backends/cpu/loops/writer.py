"""Writes a nest as C, over the macros of native/model/operators.h.

Every statement is scalar. A tile's cells sit together in one loop over the lanes of a vector,
which clang turns into a single turn of vector instructions, with the cells in registers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cpu.loops.c_text import Printer, c_type, literal
from rlens_tvm.backends.cpu.loops.nest import IN_REGISTERS, Nest
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import FLOAT32, INT64
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import size

# A float sum takes so many terms, and such runs are added in a double. Products may have more.
_RUN, _RUN_OF_PRODUCTS = 32, 256
_ENOUGH_TASKS = 8


class Share(NamedTuple):
    """Threads divide an axis among them, in multiples of a grain."""

    axis: Expr
    grain: int


class _Span(NamedTuple):
    """A tile's cells along the vector axis: one at each offset, of so many lanes."""

    offsets: Sequence[int]
    lanes: int | str
    is_one_vector: bool
    skip: int = 0  # the first lanes, which another vector has summed already


def step_of(nest: Nest, axis: Expr) -> int:
    return nest.nv * nest.width if axis == nest.vector else nest.jammed.get(axis, 1)


def nest_text(nest: Nest, printer: Printer, share: Share | None = None) -> str:
    """The body of a function that has `thread` and `threads`."""
    return _Writer(nest, printer, share).text()


def _name(axis: Expr) -> str:
    return str(axis.data[0])


def _length(axis: Expr) -> str:
    return str(axis.data[2] or ex.extent(axis))


class _Writer:
    def __init__(self, nest: Nest, printer: Printer, share: Share | None) -> None:
        self._nest, self._stage, self._print = nest, nest.stage, printer
        self._vector, self._jammed = nest.vector, nest.jammed  # less at an edge
        self._span = _Span([0], 1, False)
        inner = (nest.vector, nest.row, nest.column) if nest.column else (nest.row, nest.vector)
        tiled = [axis for axis in inner if axis and axis in self._stage.axes]
        plain = [axis for axis in self._stage.axes if axis not in tiled]
        self._order, self._packs_at = plain + tiled, -1
        if nest.packed:
            own = [axis for axis in plain if axis in ex.axes_in(*nest.packed)]
            self._order = [*own, nest.vector, *(a for a in plain if a not in own), *tiled[:1]]
            self._packs_at = len(own) + 1
        tasks = {a: min(_ENOUGH_TASKS, ex.extent(a) // step_of(nest, a)) for a in self._order}
        shared = max(tasks, key=tasks.__getitem__, default=None)
        self._share = share or (shared and Share(shared, step_of(nest, shared)))

    def text(self) -> str:
        if not self._share:
            return f"if (!thread) {{ {self._loops(0)} }}"
        axis, grain = self._share
        return f"{{ SHARE_RANGE({_length(axis)}, {grain}); {self._loops(0)} }}"

    # Loops

    def _loops(self, depth: int) -> str:
        before = self._pack() if depth == self._packs_at else ""
        if depth == len(self._order):
            return before + (self._along_sum() if self._nest.is_along_sum else self._tile())
        axis = self._order[depth]
        ends = ("from", "to") if self._share and axis == self._share.axis else ("0", _length(axis))
        return before + self._over(axis, *ends, partial(self._loops, depth + 1))

    def _over(
        self, axis: Expr, first: str, end: str, body: Callable[[], str], unroll: int = 1
    ) -> str:
        """Whole steps, and then the edge if the range has it."""
        name, step, whole = _name(axis), step_of(self._nest, axis), _length(axis)
        if axis not in (*self._jammed, self._vector):
            head = f"for (long {name} = {first}; {name} < {end}; {name}++)"
            return f"UNROLL({unroll}) {head} {{ {body()} }}"
        if axis == self._vector and self._is_left_to_clang:
            self._span = _Span([0], f"{end} - {first}", False)
            return f"{{ long {name}_ = {first}; {body()} }}"
        text, at = "", f"{name}_"
        if ex.extent(axis) >= step:
            self._jammed |= {axis: step} if axis in self._jammed else {}
            self._span = self._cells(step) if axis == self._vector else self._span
            text = f"UNROLL({unroll}) for (; {at} + {step} <= {end}; {at} += {step}) {{ {body()} }}"
        for head in self._edges(axis, end, whole, step):
            text += f" {head} {{ {body()} }}"
        return f"{{ long {at} = {first}; {text} }}"

    def _edges(self, axis: Expr, end: str, whole: str, step: int) -> Iterator[str]:
        """Sets the tile's size for each edge, and gives the statement that leads to it."""
        at, width, varies = f"{_name(axis)}_", self._nest.width, bool(axis.data[2])
        left, guard = ex.extent(axis) % step, f"if ({at} < {end})"
        if step == 1 or not (left or varies):
            return
        if axis in self._jammed:
            self._jammed[axis] = 1 if varies else left
            yield f"UNROLL(1) for (; {at} < {end}; {at}++)" if varies else guard
        elif not self._nest.is_along_sum:
            self._span = _Span([0], f"{whole} - {at}", False) if varies else self._cells(left)
            yield guard
        elif varies:
            self._span = _Span([0], f"least({width}, {whole} - {at})", False)
            yield f"UNROLL(1) for (; {at} < {end}; {at} += {width})"
        else:
            if left >= width:
                self._span = self._cells(left // width * width)
                yield guard
            if left % width:
                self._span = _Span([left - width], width, True, -left % width)
                yield guard

    def _cells(self, count: int) -> _Span:
        """A last vector that is not whole overlaps its neighbour, and computes the same there."""
        width = self._nest.width
        if self._nest.nv > IN_REGISTERS:
            return _Span([0], count, False)
        return _Span([min(at, count - width) for at in range(0, count, width)], width, True)

    @property
    def _is_left_to_clang(self) -> bool:
        """It chooses wider vectors for narrow types, and has edges for any length."""
        narrowest = min(t.dtype.nbytes for t in (*self._stage.reads, *self._stage.writes))
        is_long = ex.extent(self._vector) >= 32 * self._nest.lanes
        return not self._stage.steps and bool(self._vector.data[2] or (narrowest < 4 and is_long))

    # Tiles

    @property
    def _rows(self) -> list[str]:
        """For each row of the tile, the declaration of its indices."""
        own = [
            [f"long {_name(axis)} = {_name(axis)}_ + {r};" for r in range(n)]
            for axis, n in self._jammed.items()
        ]
        return ["".join(parts) for parts in itertools.product(*own)]

    def _in_cells(self, statement: Callable[[str], str], rows: Sequence[str] = ()) -> str:
        """`statement` is told the subscripts of a cell's partial results."""
        span, vector, cells = self._span, _name(self._vector), []
        for r, row in enumerate(rows or self._rows):
            for c, offset in enumerate(span.offsets):
                where = f"long {vector} = {vector}_ + {offset} + l, cell = {c}; {row}"
                cells.append(f"{{ {where} {statement(f'[{r}][{c}][l]')} }}")
        head = "VECTOR" if span.is_one_vector else "INDEPENDENT"
        return f"{head}(l, {span.lanes}) {{ {' '.join(cells)} }}"

    def _array(self, kind: str, name: str, rows: int | None = None) -> str:
        nest, is_whole = self._nest, self._span.is_one_vector or self._nest.is_along_sum
        shape = (nest.nv, nest.width) if is_whole else (1, nest.nv * nest.width)
        return f"{kind} {name}[{rows or len(self._rows)}][{shape[0]}][{shape[1]}];"

    def _pack(self) -> str:
        nest, text = self._nest, ""
        for n, part in enumerate(nest.packed):
            text += self._array(c_type(part.dtype), f"p{n}", size(self._stage.reduced))

        def copy(_: str) -> str:
            return " ".join(
                f"{self._print(to)} = {self._print(e)};" for e, to in self._panels.items()
            )

        return text + self._nested(self._stage.reduced, lambda: self._in_cells(copy, [""]))

    @property
    def _panels(self) -> dict[Expr, Expr]:
        at = self._print(ex.flat(self._stage.reduced, map(ex.extent, self._stage.reduced)))
        parts = enumerate(self._nest.packed)
        return {e: Expr("text", e.dtype, data=f"p{n}[{at}][cell][l]") for n, e in parts}

    def _nested(self, axes: Sequence[Expr], body: Callable[[], str]) -> str:
        if not axes:
            return body()
        return self._over(axes[0], "0", _length(axes[0]), partial(self._nested, axes[1:], body))

    def _held(self, at: str) -> str:
        starts = enumerate(self._stage.starts)
        return " ".join(f"{c_type(e.dtype)} r{n} = a{n}{at};" for n, e in starts)

    def _terms(self, axes: Sequence[Expr], first: str = "0", end: str = "") -> str:
        """The loops over reduced axes. The first runs between those ends."""
        (axis, *inner), nest, end = axes, self._nest, end or _length(axes[0])
        if inner:
            return self._over(axis, first, end, partial(self._terms, inner))
        limits, plain = nest.masking
        masked, unmasked = (partial(self._step, own) for own in (self._stage.steps, plain))
        if not limits:
            return self._over(axis, first, end, masked, nest.unroll)
        text = f"long some = {first}, all = some, all_end = {end}, some_end = all_end;"
        for limit in limits:
            factor = ex.stride(limit, axis) or 0
            low, high = self._over_tile(ex.linear([(limit, 1), (axis, -factor)]))
            if factor > 0:
                text += f"some = most(some, -{high}), all = most(all, -{low});"
            else:
                text += f"some_end = least(some_end, {high} + 1);"
                text += f"all_end = least(all_end, {low} + 1);"
        text += "all = least(all, some_end), all_end = most(all, all_end);"
        text += self._over(axis, "some", "all", masked)
        text += self._over(axis, "all", "all_end", unmasked, nest.unroll)
        return f"{{ {text} {self._over(axis, 'all_end', 'some_end', masked)} }}"

    def _over_tile(self, index: Expr) -> Iterator[str]:
        """Its least and its greatest among the tile's cells."""
        offsets, lanes = self._span.offsets, self._span.lanes
        ends = {self._vector: (min(offsets), f"{max(offsets)} + {lanes} - 1")}
        ends |= {axis: (0, str(n - 1)) for axis, n in self._jammed.items()}
        for is_least in (True, False):
            corner = {}
            for axis, (first, last) in ends.items():
                own = first if ((ex.stride(index, axis) or 0) > 0) == is_least else last
                corner[axis] = Expr("text", INT64, data=f"({_name(axis)}_ + {own})")
            yield f"({self._print(ex.replaced(index, corner))})"

    def _step(self, given: Sequence[Expr]) -> str:
        steps, skip = [ex.replaced(step, self._panels) for step in given], self._span.skip

        def update(at: str) -> str:
            texts = ((n, self._print(step)) for n, step in enumerate(steps))
            own = (f"a{n}{at} = {f'l < {skip} ? r{n} : ' * bool(skip)}{text};" for n, text in texts)
            return f"{self._held(at)} {' '.join(own)}"

        return self._in_cells(update)

    def _stores(self) -> str:
        return " ".join(map(self._print.store, self._stage.places, self._stage.values))

    @property
    def _run(self) -> tuple[int, int] | None:
        """For a long sum: the reduced axis that is cut into runs, and the length of one."""
        stage, nest = self._stage, self._nest
        if not stage.join or (stage.join[0], stage.starts[0].dtype) != ("add", FLOAT32):
            return None
        steps = [ceil_div(ex.extent(axis), step_of(nest, axis)) for axis in stage.reduced]
        most = _RUN_OF_PRODUCTS if nest.cells > 1 and len(stage.reads) > 1 else _RUN
        if math.prod(steps) <= (4 if nest.is_along_sum else 2) * most:
            return None
        cut = next(n for n in range(len(steps)) if math.prod(steps[n + 1 :]) <= most)
        return cut, most // math.prod(steps[cut + 1 :]) * step_of(nest, stage.reduced[cut])

    def _sum(self, flush: str) -> str:
        if not self._run:
            return self._terms(self._stage.reduced)
        reduced, (cut, run) = self._stage.reduced, self._run
        whole = _length(reduced[cut])
        runs = self._terms(reduced[cut:], "top", f"least(top + {run}, {whole})")
        text = f"UNROLL(1) for (long top = 0; top < {whole}; top += {run}) {{ {runs} {flush} }}"
        return self._nested(reduced[:cut], lambda: text)

    def _tile(self) -> str:
        starts = list(enumerate(self._stage.starts))
        if not starts:
            return self._in_cells(lambda _: self._stores())
        text = "".join(self._array(c_type(e.dtype), f"a{n}") for n, e in starts)
        text += self._in_cells(
            lambda at: " ".join(f"a{n}{at} = {self._print(e)};" for n, e in starts)
        )
        if not self._run:
            return text + self._sum("") + self._in_cells(lambda at: self._held(at) + self._stores())
        text += self._array("double", "wide") + self._in_cells(lambda at: f"wide{at} = 0;")
        text += self._sum(self._in_cells(lambda at: f"wide{at} += a0{at}, a0{at} = 0;"))
        return text + self._in_cells(lambda at: f"float r0 = wide{at} + a0{at}; {self._stores()}")

    def _along_sum(self) -> str:
        """Each lane has a partial result of its own, and they are joined at the end."""
        assert self._stage.join
        (op, _), (start,), (nv, width) = (
            self._stage.join,
            self._stage.starts,
            (self._nest.nv, self._nest.width),
        )
        kind, rows = c_type(start.dtype), range(len(self._rows))

        def join(a: str, b: str) -> str:
            return self._print(
                Expr(op, start.dtype, tuple(Expr("text", start.dtype, data=x) for x in (a, b)))
            )

        def in_rows(statement: Callable[[int], str]) -> str:
            return " ".join(f"{{ {row} {statement(r)} }}" for r, row in enumerate(self._rows))

        def in_lanes(statement: Callable[[int], str]) -> str:
            return f"VECTOR(l, {width}) {{ {in_rows(statement)} }}"

        def gathered(r: int) -> str:
            cells = [f"a0[{r}][{c}][l]" for c in range(nv)]
            while cells[1:]:
                cells = [*cells[2:], join(*cells[:2])]
            return cells[0]

        is_picked = not op.endswith(("add", "multiply"))
        neutral = self._print(start) if is_picked else literal(op != "add", start.dtype)

        def cleared(r: int) -> str:
            return " ".join(f"a0[{r}][{c}][l] = {neutral};" for c in range(nv))

        text = self._array(kind, "a0") + in_lanes(cleared)
        last = f"{kind} r0 = {join(self._print(start), 'last[{r}][0]')};"
        if self._run:
            text += f"double last[{len(rows)}][{width}];" + in_lanes(lambda r: f"last[{r}][l] = 0;")
            text += self._sum(in_lanes(lambda r: f"last[{r}][l] += {gathered(r)}; {cleared(r)}"))
        else:
            text += self._sum("") + f"{kind} last[{len(rows)}][{width}];"
            text += in_lanes(lambda r: f"last[{r}][l] = {gathered(r)};")
        for half in (width >> n for n in range(1, width.bit_length())):
            for r in rows:
                ends = f"last[{r}][l]", f"last[{r}][l + {half}]"
                text += (
                    f"EACH(l, {half}) {ends[0]} = {' + '.join(ends) if self._run else join(*ends)};"
                )
        return text + in_rows(lambda r: f"{last.replace('{r}', str(r))} {self._stores()}")
