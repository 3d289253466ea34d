"""Evaluates a user's own definition in float64, at sampled outputs and only what those need.

Each value carries a bound on the error that float32 may give it, so each output is judged by the
sizes that went into it. A bound that is infinite says that any result could be right.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BOOL, FLOAT16, FLOAT32, Array, DType
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, Unscheduled, running, size
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.reference import Expected, input_bits
from rlens_tvm.ops.workload import ACCURACY, PLAIN_ERROR, Domain, Stress
from rlens_tvm.support.errors import InputError, quote

# Runs a stage by TVM's own build, from the arrays that it reads to those that it writes.
RunByTvm = Callable[[Unscheduled, Sequence[Array]], list[Array]]

_SAMPLES, _MOVES, _LOADS, _CHUNK = 2048, 120, 3_000_000, 250_000
_FEWER = 12  # times less work for stressed inputs, and for each domain that is tried
_MOST_DOMAINS = 64  # that are tried blindly
_FUNCTION_ERROR = 5e-6
_TAILS = "erf", "sigmoid"  # their errors do not shrink with their results
_EXACT = {"negative", "abs", "larger", "smaller", "floor", "ceil", "trunc", "round", "copysign"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "larger": np.maximum,
    "smaller": np.minimum,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "through_half": lambda x: x,
    "trunc_divide": lambda x, y: (x - np.fmod(x, y)) // y,
    "nonneg": lambda x: x >= 0,
    "zero": lambda x: x == 0,
    "and": lambda *tests: np.logical_and.reduce(np.broadcast_arrays(*tests)),
    "not": np.logical_not,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
}


class Value(NamedTuple):
    value: Any
    error: Any = 0.0


def _magnitude(x: Any) -> Any:
    return np.where(np.isfinite(x), np.abs(x), 0)


def _apart(a: Any, b: Any) -> Any:
    same = (a == b) | (a != a) & (b != b)
    return np.where(same, 0, np.nan_to_num(np.abs(np.float64(a) - b), nan=np.inf, posinf=np.inf))


def _rounded(x: Value, dtype: DType, share: float = 0) -> Value:
    """To a float type. What is past its range may be anything."""
    limits, own = np.finfo(dtype), _magnitude(x.value)
    error = x.error + own * (share or dtype.epsilon) + 2 * float(limits.smallest_normal)
    return Value(x.value, np.where(own < 0.99 * float(limits.max), error, np.inf))


def _apply(e: Expr, operands: Sequence[Value]) -> Value:
    def function(*values: Any) -> Any:
        if e.op == "linear":
            return sum(x * n for x, n in zip(values, e.data, strict=False)) + e.data[-1]
        result = (
            values[0] if e.op == "cast" else (_FUNCTIONS.get(e.op) or getattr(np, e.op))(*values)
        )
        if e.dtype.is_float:
            return np.float64(result)
        return np.int64(
            np.asarray(result != 0 if e.dtype == BOOL else np.int64(result)).astype(e.dtype)
        )

    values, errors = zip(*operands, strict=True)
    result = function(*values)
    error: Any = 0.0
    for n, own in enumerate(errors):
        if not np.any(own):
            continue
        if e.op in ("add", "subtract", "multiply") and e.dtype.is_float:
            moved = own * (_magnitude(values[1 - n]) + errors[1 - n] if e.op == "multiply" else 1)
        elif not (e.args[n].dtype.is_float or (e.op == "cast" and e.dtype.is_float)):
            moved = np.where(own > 0, np.inf, 0)  # a comparison or a rounding before it was close
        else:
            ends = (function(*values[:n], values[n] + by, *values[n + 1 :]) for by in (own, -own))
            moved = np.where(own < np.inf, np.maximum(*(_apart(x, result) for x in ends)), np.inf)
            if e.op in ("divide", "equal", "not_equal"):  # the ends say nothing of what is between
                gap = values[n] * n if e.op == "divide" else values[0] - values[1]
                is_near = (np.abs(gap) <= own) & (own > 0) & (n or e.op != "divide")
                moved = np.where(is_near, np.inf, moved)
        error = error + moved
    if not e.dtype.is_float or e.op in _EXACT:
        return Value(result, error)
    if e.op == "through_half":
        return _rounded(Value(result, error), FLOAT16)
    is_plain = e.op in ("add", "subtract", "multiply", "divide", "cast")
    error += 4 * FLOAT32.epsilon * (e.op in _TAILS)
    return _rounded(Value(result, error), FLOAT32, 0 if is_plain else _FUNCTION_ERROR)


class _Evaluation:
    def __init__(self, compute: Compute, seed: int, stress: Stress, by_tvm: RunByTvm) -> None:
        self._compute, self._seed, self._stress, self._by_tvm = compute, seed, stress, by_tvm
        self._writers = {tensor: stage for stage in compute.stages for tensor in stage.writes}
        self._known: dict[Tensor, tuple[Array, Array, Array]] = {}  # where, values and errors
        self.loads = 0

    def read(self, tensor: Tensor, at: Array) -> Value:
        self.loads += at.size
        wide = np.float64 if tensor.dtype.is_float else np.int64
        if not (stage := self._writers.get(tensor)):
            number = self._compute.tensors.index(tensor)
            bits = input_bits(self._compute, self._seed, number, at, self._stress)
            return Value(bits.astype(f"u{tensor.dtype.nbytes}").view(tensor.dtype).astype(wide))
        for own in (own for own in stage.writes if own not in self._known):
            kinds = bool, np.float64 if own.dtype.is_float else np.int64, np.float64
            self._known[own] = tuple(np.zeros(own.size, kind) for kind in kinds)  # type: ignore[assignment]
        known, values, errors = self._known[tensor]
        if (missing := np.unique(at[~known[at]])).size:
            self._fill(stage, missing)
        return Value(values[at], errors[at])

    def _fill(self, stage: Stage | Unscheduled, at: Array) -> None:
        if isinstance(stage, Unscheduled):
            self._keep(stage.writes, slice(None), self._unscheduled(stage))
            return
        rows = max(1, _CHUNK // size(stage.reduced)) if stage.join else _CHUNK
        for part in np.array_split(at, -(-at.size // rows)):
            point = _point(stage.axes, part[:, None])
            point |= self._reduce(stage, point)
            results = [self._evaluate(value, point, True) for value in stage.values]
            self._keep(stage.writes, part[:, None], results)

    def _keep(self, tensors: Sequence[Tensor], at: Any, results: Sequence[Value]) -> None:
        for tensor, result in zip(tensors, results, strict=True):
            known, values, errors = self._known[tensor]
            is_rounded = tensor.dtype == FLOAT16 and tensor not in self._compute.tensors[-1:]
            values[at], errors[at] = _rounded(result, FLOAT16) if is_rounded else result
            known[at] = True

    def _unscheduled(self, stage: Unscheduled) -> list[Value]:
        """It is run twice, to see what the errors in its inputs do."""
        given = [self.read(t, np.arange(t.size).reshape(t.shape)) for t in stage.reads]
        random, runs = np.random.default_rng(0), []
        for reach in (0, 1):
            moved = (
                x
                + reach
                * t.dtype.is_float
                * np.nan_to_num(by, posinf=0)
                * random.uniform(-1, 1, t.shape)
                if t.dtype.is_float
                else x
                for (x, by), t in zip(given, stage.reads, strict=True)
            )
            arrays = [
                np.asarray(x).astype(t.dtype) for x, t in zip(moved, stage.reads, strict=True)
            ]
            runs.append(self._by_tvm(stage, arrays))
        results = []
        for tensor, own, other in zip(stage.writes, *runs, strict=True):
            share = max(ACCURACY, 30 * tensor.dtype.epsilon) * tensor.dtype.is_float
            error = 8 * _apart(own, other) + share * _magnitude(own).max()
            results.append(Value(own.ravel(), error.ravel()))
        return results

    def _reduce(self, stage: Stage, point: dict[Expr, Value]) -> dict[Expr, Value]:
        held = [self._evaluate(start, point, True) for start in stage.starts]
        names, count = (
            [running(n, e.dtype) for n, e in enumerate(stage.starts)],
            size(stage.reduced),
        )
        if not stage.join or stage.join[0] == "multiply":
            for number in range(count if held else 0):
                here = point | _point(stage.reduced, number) | dict(zip(names, held, strict=True))
                held = [self._evaluate(step, here, True) for step in stage.steps]
            return dict(zip(names, held, strict=True))
        (op, term), (total, error), dtype = stage.join, held[0], names[0].dtype
        join: Any = _FUNCTIONS.get(op) or getattr(np, op)
        for numbers in np.array_split(np.arange(count), -(-count // _CHUNK)):
            terms = self._evaluate(term, point | _point(stage.reduced, numbers[None]), True)
            values, errors, _ = np.broadcast_arrays(*terms, numbers[None])
            if op == "add":
                sizes = _magnitude(values).sum(1, keepdims=True) + _magnitude(total)
                error = error + errors.sum(1, keepdims=True) + PLAIN_ERROR * sizes * dtype.is_float
                error = np.where(sizes < float(np.finfo(FLOAT32).max), error, np.inf)
            else:
                error = np.maximum(error, errors.max(1, keepdims=True))
            total = join(total, join.reduce(values, 1, keepdims=True))
        return {names[0]: Value(total if dtype.is_float else np.int64(total.astype(dtype)), error)}

    def _evaluate(self, e: Expr, point: Mapping[Expr, Value], is_used: Any) -> Value:
        if not e.args and e.op != "load":
            return point.get(e) or Value((np.float64 if e.dtype.is_float else np.int64)(e.data))
        if e.op == "select":
            test, doubt = self._evaluate(e.args[0], point, is_used)
            a = self._evaluate(e.args[1], point, is_used & (test != 0))
            b = self._evaluate(e.args[2], point, is_used & (test == 0))
            error = np.where(test, a.error, b.error)
            if np.any(doubt):
                error = np.where(doubt, a.error + b.error + _apart(a.value, b.value), error)
            return Value(np.where(test, a.value, b.value), error)
        operands = [self._evaluate(arg, point, is_used) for arg in e.args]
        if e.op != "load":
            return _apply(e, operands)
        tensor, at, doubt = e.data, np.zeros((1, 1), np.int64), 0
        for (index, error), limit, written in zip(operands, tensor.shape, e.args, strict=True):
            if (is_outside := (index < 0) | (index >= limit)).any():
                if (is_outside & is_used).any() and not ex.found("load", written):
                    raise InputError(f"{quote(self._compute)} reads outside {quote(tensor.name)}")
                index = np.clip(index, 0, limit - 1)
            at, doubt = at * limit + index, doubt + error
        value, error = self.read(tensor, at)
        return Value(value, np.where(doubt, np.inf, error) if np.any(doubt) else error)


def _point(axes: Sequence[Expr], at: Any) -> dict[Expr, Value]:
    point = {}
    for axis in axes[::-1]:
        at, own = np.divmod(at, ex.extent(axis))
        point[axis] = Value(own)
    return point


def _sample(evaluation: _Evaluation, tensor: Tensor, seed: int, loads: int) -> Array:
    """Runs along one axis at a time. An axis whose steps need little new work gets the most."""
    random, shape, last = (
        np.random.default_rng(seed),
        tensor.shape or (1,),
        evaluation.loads + loads,
    )
    points, spent = [np.zeros(len(shape), int), np.array(shape) - 1], Counter[int]()
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    for move in range(_MOVES if axes else 0):
        if move >= len(axes) and (evaluation.loads > last or len(points) > _SAMPLES):
            break
        axis, before = min(axes, key=spent.__getitem__), evaluation.loads
        run = np.tile(points[random.integers(len(points))], (2 + min(move, 30), 1))
        run[:, axis] = [shape[axis] - 1, *random.integers(shape[axis], size=len(run) - 1)]
        evaluation.read(tensor, np.ravel_multi_index(tuple(run.T), shape))
        points += list(run)
        spent[axis] += evaluation.loads - before + 1000
    return np.unique(np.ravel_multi_index(tuple(np.array(points).T), shape))


def expect(
    compute: Compute, seed: int, stress: Stress, by_tvm: RunByTvm, fewer: int = 1
) -> Iterator[Expected]:
    """One for each output."""
    evaluation = _Evaluation(compute, seed, stress, by_tvm)
    for number in range(-compute.outputs, 0):
        tensor, loads = compute.tensors[number], _LOADS // (_FEWER if stress else fewer)
        with np.errstate(all="ignore"):
            is_small = tensor.size * compute.reduction <= loads // 64
            at = np.arange(tensor.size) if is_small else _sample(evaluation, tensor, seed, loads)
            values, errors = evaluation.read(tensor, at)
        errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
        errors *= ACCURACY / PLAIN_ERROR if stress else 2
        yield Expected(compute, seed, at, values.astype(np.float64), errors, stress, number)


def with_domains(compute: Compute, by_tvm: RunByTvm) -> Compute:
    """With the ranges of inputs under which the most outputs are numbers that can be judged."""

    def score(domains: Sequence[int]) -> float:
        if (key := tuple(domains)) not in scores:
            each = expect(replace(compute, domains=key), 0, Stress.NONE, by_tvm, _FEWER)
            told = (np.isfinite(e.values + e.tolerance).mean() for e in each)
            scores[key] = math.prod(map(float, told))
        return scores[key]

    scores: dict[tuple[int, ...], float] = {}
    choices = [
        _domains(compute, *pair) for pair in zip(compute.tensors, compute.roles, strict=True)
    ]
    alike = ([own[min(n, len(own) - 1)] for own in choices] for n in range(len(Domain)))
    best = next(alike)
    for domains in alike:
        best = best if score(best) == 1 else max(best, domains, key=score)
    for _, (number, own) in itertools.product(range(2), enumerate(choices)):
        others = ([*best[:number], domain, *best[number + 1 :]] for domain in own)
        best = best if score(best) == 1 else max(best, *others, key=score)
    mixed = itertools.islice(itertools.product(*choices), _MOST_DOMAINS)
    if not score(best) and not score(best := list(next(filter(score, mixed), best))):
        raise InputError(
            f"{quote(compute)} leaves an output unwritten, NaN or infinite on every input that we "
            "tried, so no kernel could be checked"
        )
    return replace(compute, domains=tuple(best))


def _domains(compute: Compute, tensor: Tensor, role: str) -> list[int]:
    if role == "out" or tensor.dtype == BOOL:
        return [2 * (role == "in")]
    if tensor.dtype.is_float:
        return list(Domain)
    sizes = [  # of the axes that it indexes
        limit
        for stage in compute.stages
        for load in (ex.found("load", *stage.sources) if isinstance(stage, Stage) else ())
        for index, limit in zip(load.args, load.data.shape, strict=True)
        if any(own.data == tensor for own in ex.found("load", index))
    ]
    if sizes:
        return [min(*sizes, ex.limits(tensor.dtype)[1])]
    # TVM's own code would take any index as it is.
    return [2] if any(tensor in stage.reads for stage in compute.unscheduled) else [0, 16]
