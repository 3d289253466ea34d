"""Reads one of TVM's blocks, with the loops round it, as a stage of our own expressions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, running
from rlens_tvm.ir.tensor import Tensor

TYPES = [dtype for dtype in DType if dtype.is_carried or dtype == FLOAT16]
_DEEPEST = 150
_BINARY = {  # by TVM's class: for floats, and for integers
    "Add": ("add", "add"),
    "Sub": ("subtract", "subtract"),
    "Mul": ("multiply", "multiply"),
    "Div": ("divide", "trunc_divide"),
    "Mod": ("fmod", "fmod"),
    "FloorDiv": ("floor_divide", "floor_divide"),
    "FloorMod": ("remainder", "remainder"),
    "Min": ("smaller", "minimum"),
    "Max": ("larger", "maximum"),
    **{f"Bitwise{name}": (f"bitwise_{name.lower()}",) * 2 for name in ("And", "Or", "Xor")},
    "LShift": ("bitwise_left_shift",) * 2,
    "RShift": ("bitwise_right_shift",) * 2,
}
_COMPARISONS = {  # ours for any values; for indices, the sign and offset of a - b that is >= 0
    "LT": ("less", -1, -1),
    "LE": ("less_equal", -1, 0),
    "GT": ("greater", 1, -1),
    "GE": ("greater_equal", 1, 0),
    "EQ": ("equal", 1, 0),
    "NE": ("not_equal", 1, 0),
}
_SAME = (
    "exp log log1p sqrt rsqrt erf tanh sigmoid sin cos tan asin acos atan atan2 sinh cosh asinh "
    "acosh atanh floor ceil trunc round fmod copysign hypot"
)
_RENAMED = {"pow": "power", "fabs": "abs", "nearbyint": "round"}
_POWERS = {0.5: "sqrt", -0.5: "rsqrt"}


class Opaque(Exception):
    """Why a stage is left to TVM."""


def _greatest(count: Expr) -> int:
    """Point by point along one short axis, since an adaptive pool's two ends move together."""
    axis, *others = ex.axes_in(count) or [None]
    if not axis or others or ex.extent(axis) > 256:
        return ex.bounds(count)[1]
    each = (ex.substitute(count, {axis: ex.const(n)}) for n in range(ex.extent(axis)))
    return max(ex.bounds(own)[1] for own in each)


def _masked(step: Expr, own: Expr, inside: Expr, start: Expr) -> Expr:
    """A step that does nothing outside its loop's range."""
    if not (join := Stage((), (), (), steps=(step,)).join) or join[0] == "multiply":
        return ex.make("select", step.dtype, inside, step, own)
    neutral = ex.const(0, step.dtype) if join[0] == "add" else start
    return step._replace(args=(own, ex.make("select", step.dtype, inside, join[1], neutral)))


class BlockReader:
    def __init__(self, tensors: dict[Any, Tensor]) -> None:
        self._tensors, self._bound = tensors, dict[Any, Expr]()
        self._held: dict[Expr, Expr] = {}  # for a place that is reduced into, its partial result
        self._inside: list[Expr] = []  # whether a point is within the loops' ranges

    def read(self, statement: Any) -> Stage:
        block, axes, reduced = self._axes(statement)
        starts = self._stores(block.init) if block.init else {}
        self._held = {place: running(n, place.dtype) for n, place in enumerate(starts)}
        results = self._stores(block.body)
        if (inside := ex.make("and", BOOL, *self._inside)) != ex.TRUE:
            results = {
                place: _masked(step, self._held[place], inside, starts[place])
                for place, step in results.items()
                if place in starts
            }
        tensors = [place.data for place in results]
        order = [axis for place in list(results)[:1] for axis in place.args]
        whole = (own if own.op == "axis" else ex.axis(f"u{n}", 1) for n, own in enumerate(order))
        stage = Stage(tuple(whole), tuple(results), tuple(results.values()))
        shape = tuple(map(ex.extent, stage.axes))
        is_whole = all(place == ex.load(place.data, *stage.axes) for place in results)
        is_once = sorted(axis for axis in order if axis != ex.ZERO) == sorted(axes)
        if not (results and is_whole and is_once) or any(t.shape != shape for t in tensors):
            raise Opaque("it does not write each element once, at its own indices")
        if starts.keys() != results.keys() if starts else reduced:
            raise Opaque("its reduction has no start")
        if reduced:
            steps = tuple(results[place] for place in starts)
            stage = Stage(
                stage.axes,
                tuple(starts),
                tuple(self._held.values()),
                reduced,
                tuple(starts.values()),
                steps,
            )
        else:  # any reduction has a single term
            first = {self._held[place]: start for place, start in starts.items()}
            stage = stage.changed(lambda e: ex.substitute(e, first))
        if set(stage.reads) & set(tensors) or ex.axes_in(*stage.starts) & set(reduced):
            raise Opaque("it reads what it writes")
        return stage

    def _axes(self, statement: Any) -> tuple[Any, list[Expr], tuple[Expr, ...]]:
        """A reduction whose range follows an outer axis is a block inside a block."""
        loops, block, axes, reduced = {}, None, list[Expr](), list[Expr]()
        while isinstance(statement, tirx.For | s_tir.SBlockRealize) and not (block and block.init):
            if isinstance(statement, tirx.For):
                loops[statement.loop_var], statement, block = statement, statement.body, None
                continue
            block = statement.block
            if not is_literal(statement.predicate, 1) or block.alloc_buffers or block.match_buffers:
                raise Opaque("its block has a predicate or buffers of its own")
            for own, value in zip(block.iter_vars, statement.iter_values, strict=True):
                if own.iter_type not in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce):
                    raise Opaque("its steps depend on each other")
                if value in loops:
                    kind = axes if own.iter_type == tirx.IterVar.DataPar else reduced
                    self._bound[value] = self._axis(loops.pop(value), kind, kind is reduced)
                elif not (is_literal(value, 0) or value in self._bound):
                    raise Opaque("its loops are scheduled already")
                self._bound[own.var] = self._value(value)
            statement = block.body
        if not block or not all(is_literal(loop.extent, 1) for loop in loops.values()):
            raise Opaque("it is not one block in a nest of loops")
        return block, axes, tuple(reduced)

    def _axis(self, loop: Any, kind: list[Expr], is_reduced: bool) -> Expr:
        """Adds an axis over all that the loop may reach, and gives the loop's value."""
        first, count = self._value(loop.min), self._value(loop.extent)
        if not (
            _is_index(first)
            and _is_index(count)
            and (loop.step is None or is_literal(loop.step, 1))
        ):
            raise Opaque("the range of a loop depends on values")
        if (most := _greatest(count)) < 1 or (count.op != "const" and not is_reduced):
            raise Opaque("the range of a loop is empty or not fixed")
        axis = ex.axis(f"{'ik'[is_reduced]}{len(kind)}", most)
        kind += [axis] * (most > 1)
        self._inside.append(ex.make("nonneg", BOOL, ex.linear([(count, 1), (axis, -1)], -1)))
        return ex.linear([(axis, 1), (first, 1)])

    def _stores(self, body: Any) -> dict[Expr, Expr]:
        stores: dict[Expr, Expr] = {}
        for statement in tirx.stmt_list(body):
            if isinstance(statement, tirx.Bind):
                self._bound[statement.var] = self._value(statement.value)
            elif isinstance(statement, tirx.BufferStore):
                place = self._load(statement.buffer, statement.indices, 0)
                stores[place] = ex.cast(self._value(statement.value), place.dtype)
                self._held = (
                    self._held | {place: stores[place]} if place in self._held else self._held
                )
            else:
                raise Opaque(f"it holds a statement of the kind {type(statement).__name__}")
        self._held = {place: running(n, place.dtype) for n, place in enumerate(self._held)}
        return stores

    def _load(self, buffer: Any, indices: Any, depth: int) -> Expr:
        if buffer not in self._tensors:
            raise Opaque("it uses a buffer of its own")
        places = (ex.cast(self._value(index, depth), INT64) for index in indices)
        return ex.load(self._tensors[buffer], *places)

    def _value(self, node: Any, depth: int = 0) -> Expr:
        """An integer that follows from the axes alone is an int64 index, whatever its own type."""
        if str(node.ty.dtype) not in TYPES:
            raise Opaque(f"it computes in {node.ty.dtype}")
        if (depth := depth + 1) > _DEEPEST:
            raise Opaque(f"an expression is over {_DEEPEST} deep")
        own, kind = DType(str(node.ty.dtype)), type(node).__name__
        dtype = ex.held_as(own)

        def read(child: Any) -> Expr:
            return self._value(child, depth)

        if kind in ("IntImm", "FloatImm"):
            return _constant(node.value, own)
        if kind == "Var" and node in self._bound:
            return self._bound[node]
        if kind == "TensorLoad":
            return self._held.get(place := self._load(node.source, node.indices, depth), place)
        if kind == "Let":
            self._bound[node.var] = read(node.value)
            return read(node.body)
        if kind == "Cast":
            value = read(node.value)
            if _is_index(value) and not own.is_float and own != BOOL:
                return _fitted(value, own)
            value = ex.cast(value, dtype)
            return Expr("through_half", dtype, (value,)) if own == FLOAT16 else value
        if kind == "Select":
            return _chosen(dtype, *map(read, (node.condition, node.true_value, node.false_value)))
        if kind in ("Not", "BitwiseNot"):
            value = ex.cast(read(node.a), dtype)
            return ex.opposite(value) if own == BOOL else Expr("bitwise_not", dtype, (value,))
        if kind == "Call" and isinstance(node.op, tvm.ir.Op):
            return _called(str(node.op.name).partition(".")[2], dtype, node.args, read)
        if kind in (*_BINARY, *_COMPARISONS, "And", "Or"):
            return _binary(kind, dtype, read(node.a), read(node.b))
        raise Opaque(f"it holds an expression of the kind {kind}")


def is_literal(node: Any, value: int) -> bool:
    return isinstance(node, tirx.IntImm) and int(node.value) == value


def _is_index(e: Expr) -> bool:
    return e.dtype == INT64 and all(own.op not in ("load", "running") for own in ex.walk(e))


def _constant(value: float, dtype: DType) -> Expr:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return ex.const(np.array(value, dtype).item(), FLOAT32)
    return ex.const(value, BOOL if dtype == BOOL else INT64)


def _fitted(index: Expr, dtype: DType) -> Expr:
    """It stays an index unless it may wrap round in its own type."""
    (low, high), (least, most) = ex.bounds(index), ex.limits(dtype)
    return index if least <= low and high <= most else ex.cast(index, dtype)


def _chosen(dtype: DType, test: Expr, a: Expr, b: Expr) -> Expr:
    common = INT64 if all(map(_is_index, (ex.cast(test, INT64), a, b))) else dtype
    return ex.make("select", common, test, ex.cast(a, common), ex.cast(b, common))


def _binary(kind: str, dtype: DType, a: Expr, b: Expr) -> Expr:
    if kind == "And":
        return ex.make("and", BOOL, a, b)
    if kind == "Or":
        return ex.opposite(ex.make("and", BOOL, ex.opposite(a), ex.opposite(b)))
    on_indices = _is_index(a) and _is_index(b)
    if kind in _COMPARISONS:
        op, sign, offset = _COMPARISONS[kind]
        if not on_indices:
            return Expr(op, BOOL, (a, b))
        difference = ex.linear([(a, sign), (b, -sign)], offset)
        test = ex.make("zero" if kind in ("EQ", "NE") else "nonneg", BOOL, difference)
        return ex.opposite(test) if kind == "NE" else test
    op = _BINARY[kind][not dtype.is_float]
    if not dtype.is_float and op in ("trunc_divide", "fmod", "floor_divide", "remainder"):
        low, high = ex.bounds(b)
        if low <= 0 <= high:  # there is no result to give, but it must not trap
            b = ex.make("select", b.dtype, ex.cast(b, BOOL), b, ex.const(1, b.dtype))
    if on_indices:
        return _fitted(ex.make(op, INT64, a, b), dtype)
    return ex.make(op, dtype, ex.cast(a, dtype), ex.cast(b, dtype))


def _called(name: str, dtype: DType, arguments: Any, read: Callable[[Any], Expr]) -> Expr:
    def apply(op: str, *operands: Expr | float) -> Expr:
        given = (x if isinstance(x, Expr) else _constant(x, FLOAT32) for x in operands)
        return Expr(op, FLOAT32, tuple(given))

    known = "if_then_else", "likely", "isnan", "exp2", "exp10", "log2", "log10"
    if name not in (*_SAME.split(), *_RENAMED, *known):
        raise Opaque(f"it calls {name}")
    x, *others = map(read, arguments)
    if name in known[:2]:
        return _chosen(dtype, x, *others) if others else x
    if x.dtype != FLOAT32:
        raise Opaque(f"it calls {name} on integers")
    if name == "isnan":
        return Expr("not_equal", BOOL, (x, x))
    if name in ("exp2", "exp10"):
        return apply("exp", apply("multiply", x, math.log(int(name[3:]))))
    if name in ("log2", "log10"):
        return apply("multiply", apply("log", x), 1 / math.log(int(name[3:])))
    if name == "pow" and others[0].op == "const":
        if others[0].data in (1, 2, 3, 4):
            return ex.joined("multiply", [x] * int(others[0].data), x)
        if others[0].data in _POWERS:
            return apply(_POWERS[others[0].data], x)
    return apply(_RENAMED.get(name, name), x, *others)
