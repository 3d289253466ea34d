"""Writes a CPU kernel: functions under the kernel contract, and explicit vectors."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from rlens_tvm.backends.lazy_tvm import ir, tirx
from rlens_tvm.backends.statements import Index, Pointer, Statements, pointer_type
from rlens_tvm.ir.dtypes import BFLOAT16, FLOAT32, INT4, INT8, INT32, DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import MAX_TENSORS, MOST_SIZES, Tensor

__all__ = ["Arguments", "Cell", "Code", "Index", "Pointer", "Vector"]

Vector = Any  # a vector expression of float32, or of int32
_SIZES = MAX_TENSORS + 1  # as in native/model/step.h
# A core's prefetcher runs past the end of its scratch, and would take the next thread's lines.
_SCRATCH_GAP = 8192


@dataclass(frozen=True)
class Arguments:
    """What an entry point receives under the kernel contract."""

    tensors: list[Pointer]
    packed: Pointer
    thread: Index
    threads: Index
    named: Mapping[str, Pointer]
    # In a varying kernel, these replace the workload's: a product's M, or attention's B, T and S.
    sizes: Sequence[Index] = ()

    @property
    def bias(self) -> Pointer | None:
        return self.named.get("bias")

    @property
    def residual(self) -> Pointer | None:
        return self.named.get("residual")


class Cell:
    """A vector variable."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer

    @property
    def value(self) -> Vector:
        return tirx.BufferLoad(self.buffer, [0])


class _Function(NamedTuple):
    parameters: list[Any]
    body: Any

    def to_tir(self, name: str, calls: Sequence[Sequence[int | None]]) -> Any:
        """A number that every call passes is built in, which the optimiser could not know."""
        parameters, known = list(self.parameters), []
        for n, (first, *others) in enumerate(zip(*calls, strict=True)):
            if first is not None and all(other == first for other in others):
                known.append(tirx.Bind(parameters[n], tirx.IntImm("int64", first)))
                parameters[n] = tirx.Var("a", "int64")
        function = tirx.PrimFunc(
            parameters, tirx.SeqStmt([*known, self.body]) if known else self.body
        )
        return function.with_attr({"global_symbol": name, "tirx.noalias": True})


def _intrinsic(result: Any, name: str, *arguments: Any) -> Any:
    """One of LLVM's. TVM's own function would look it up anew, at twice the cost."""
    op, number = _look_up(name)
    return ir.Call(op, (number, *arguments), ret_ty=result)


@cache
def _look_up(name: str) -> tuple[Any, Any]:
    call = tirx.call_llvm_intrin("void", name)
    return call.op, call.args[0]


def _map_parameters(arguments: Sequence[Any], change: Callable[[Any], Any]) -> list[Any]:
    def nested(value: Any) -> Any:
        if isinstance(value, tuple):
            return type(value)(*map(nested, value))
        return change(value) if isinstance(value, Pointer | tirx.Var) else value

    return [
        nested(value) if value is None or isinstance(value, tuple) else change(value)
        for value in arguments
    ]


def _passed(arguments: Sequence[Any]) -> list[Any]:
    passed: list[Any] = []
    _map_parameters(arguments, passed.append)
    return passed


class Code(Statements):
    """A module under construction. Arithmetic has 32 bits; narrower types exist only in memory."""

    def __init__(self, target: Target) -> None:
        super().__init__("int64")
        self.target = target
        self.lanes = target.lanes
        self.scratch_bytes = 0
        self.instructions: set[str] = set()
        self._functions: dict[str, _Function] = {}
        self._calls = defaultdict[str, list[list[int | None]]](list)  # their plain numbers
        self._work: dict[str, float] = {}
        self._scratch: Pointer | None = None

    @property
    def hot_function(self) -> str:
        """The function that was said to do the most work, or else the last entry point."""
        return max(self._work, key=self._work.__getitem__, default=list(self._functions)[-1])

    # Functions

    def finish(self) -> dict[str, Any]:
        """TVM's functions, by name."""
        return {name: own.to_tir(name, self._calls[name]) for name, own in self._functions.items()}

    @contextmanager
    def entry(
        self, name: str, tensors: Sequence[Tensor], packed: DType, varying: bool = False
    ) -> Iterator[Arguments]:
        """Defines `pack` or `run`. `packed` is the element type of the packed weights."""
        variables, parameters = self._open_function([DType.UINT64, packed, FLOAT32, None, None])
        table, packed_weights, self._scratch, thread, threads = parameters
        pointers = []
        for number, tensor in enumerate(tensors):
            address = tirx.reinterpret(pointer_type(tensor.dtype.storage), table.buffer[number])
            pointers.append(self._declare(self.let(address), tensor.dtype))
        named = {t.name: pointer for t, pointer in zip(tensors, pointers, strict=True)}
        sizes = []
        if varying:
            address = tirx.reinterpret(pointer_type("int64"), table.buffer[_SIZES])
            values = self._declare(self.let(address), DType.INT64).buffer
            sizes = [self.let(values[number]) for number in range(MOST_SIZES)]
        yield Arguments(pointers, packed_weights, thread, threads, named, sizes)
        self._functions[name] = _Function(variables, self._close_block())

    def call(self, name: str, body: Callable[..., None], *arguments: Any, work: float = 0) -> None:
        """Calls `body` as a function of its own, written on the first call under that name.

        Indices become its parameters, as do pointers and variables inside named tuples. Anything
        else is built in, so it must follow from the name. Memory that is written has one pointer.
        `work` says how much of the kernel's time these calls take, in any unit.
        """
        passed = _passed(arguments)
        if name not in self._functions:
            self._functions[name] = self._written(body, arguments)
        self._calls[name].append([value if isinstance(value, int) else None for value in passed])
        self._work[name] = self._work.get(name, 0) + work
        values = [self._address(v) if isinstance(v, Pointer) else self._index(v) for v in passed]
        self.add(tirx.Evaluate(tirx.call_extern("void", name, *values)))

    def call_shared(
        self, name: str, body: Callable[..., None], *arguments: Any, **constants: Hashable
    ) -> None:
        """The same for a module's function, which is written once for every kernel that calls it.

        It gets a Code of its own, with no scratch and no calls, and then these arguments. No index
        may lie inside a named tuple.
        """
        kinds = _map_parameters(
            arguments, lambda value: Pointer(None, value.dtype) if isinstance(value, Pointer) else 0
        )
        assert len(_passed(kinds)) == len(_passed(arguments))
        self._functions.setdefault(name, _shared(self.target, body, *kinds, **constants))
        self.call(name, body, *arguments)

    def _written(self, body: Callable[..., None], arguments: Sequence[Any]) -> _Function:
        kinds = [v.dtype if isinstance(v, Pointer) else None for v in _passed(arguments)]
        variables, parameters = self._open_function(kinds)
        body(*_map_parameters(arguments, lambda _: parameters.pop(0)))
        return _Function(variables, self._close_block())

    def scratch(self, elements: int, dtype: DType = FLOAT32) -> Pointer:
        """Claims some of the thread's scratch memory, aligned to a cache line."""
        assert self._scratch is not None
        lines = -(-dtype.size(elements) // 64)
        self._scratch, claimed = self._scratch + lines * 16, self._scratch
        if lines:
            self.scratch_bytes = max(self.scratch_bytes, 4 * self._scratch.offset + _SCRATCH_GAP)
        return self.retyped(claimed, dtype)

    def retyped(self, pointer: Pointer, dtype: DType) -> Pointer:
        if dtype == pointer.dtype:
            return pointer
        address = tirx.reinterpret(pointer_type(dtype.storage), self._address(pointer))
        return self._declare(self.let(address), dtype)

    def view(self, buffer: Any, at: Pointer) -> Any:
        """The statement that lays one of TVM's buffers over our memory."""
        data = tirx.reinterpret(pointer_type(str(buffer.ty.dtype)), self._address(at))
        return tirx.DeclBuffer(buffer, data=data)

    # Control flow

    @contextmanager
    def share(self, tasks: Index, arguments: Arguments) -> Iterator[Index]:
        """Loops over this thread's even share of `tasks`."""
        first = self.let(tirx.truncdiv(arguments.thread * self._index(tasks), arguments.threads))
        end = tirx.truncdiv((arguments.thread + 1) * self._index(tasks), arguments.threads)
        with self.loop(end - first) as task:
            yield self.let(first + task)

    def tiles(self, total: Index, step: int, extent: Index = None) -> Iterator[tuple[Index, int]]:
        """Covers `total` in steps: yields (start, size) inside a loop, and again for the edge.

        Sizes are plain ints, so no tile tests a bound. With `extent`, covers only that much, which
        must be a multiple of `step` or leave the same edge as `total`. If `total` is not known
        here, there is code for every edge.
        """
        if not isinstance(total, int):
            whole, rest = self.divide(total if extent is None else extent, step)
            with self.loop(whole) as tile:
                yield tile * step, step
            for size in range(1, step):
                with self.when(tirx.EQ(rest, self._index(size))):
                    yield whole * step, size
            return
        whole = total // step if extent is None else self.let(self.divide(extent, step)[0])
        if total >= step:
            with self.loop(whole) as tile:
                yield tile * step, step
        if total % step:
            with self.when(True if extent is None else whole * step < extent):
                yield whole * step, total % step

    def steps(self, count: Index, unroll: int) -> Iterator[tuple[Index, int]]:
        """Like `tiles`, for a count that is not known here. What is left over goes one by one."""
        whole, rest = self.divide(count, unroll)
        with self.loop(whole) as turn:
            yield turn * unroll, unroll
        if unroll > 1:
            with self.loop(rest) as turn:
                yield whole * unroll + turn, 1

    # Values

    def select(self, condition: Any, chosen: Vector, other: Vector) -> Vector:
        return tirx.Select(condition, chosen, other)

    def indicator(self, condition: Any) -> Index:
        """1 if it holds, and otherwise 0."""
        if isinstance(condition, bool):
            return self._index(int(condition))
        return self.let(tirx.Select(condition, self._index(1), self._index(0)))

    def first_lanes(self, value: Vector, count: int, other: Vector) -> Vector:
        return value if count >= self.lanes else tirx.Select(self._mask(count), value, other)

    def constant(self, value: float, dtype: str = FLOAT32.storage) -> Vector:
        return tirx.Broadcast(tirx.const(value, dtype), self.lanes)

    def lanes_of(self, values: Sequence[float]) -> Vector:
        return self.shuffle(
            [tirx.const(value, FLOAT32.storage) for value in values], range(self.lanes)
        )

    def fma(self, a: Vector, b: Vector, c: Vector) -> Vector:
        return _intrinsic(c.ty, "llvm.fmuladd", a, b, c)

    def instruction(self, name: str, sums: Vector, a: Vector, b: Vector) -> Vector:
        """One of those in dots.py."""
        self.instructions.add(name)
        return tirx.call_pure_extern(sums.ty, name, sums, a, b)

    def lane_numbers(self, first: Index = 0) -> Vector:
        # TVM would build a ramp from an unknown start lane by lane.
        return self.spread(tirx.Cast("int32", self._index(first))) + tirx.Ramp(0, 1, self.lanes)

    def as_float(self, value: Vector) -> Vector:
        return self._convert(value, self.dtype_of(value), FLOAT32)

    def as_integer(self, value: Vector) -> Vector:
        return self._convert(value, self.dtype_of(value), INT32)

    def as_double(self, value: Vector) -> Vector:
        return self._convert(value, self.dtype_of(value), DType.FLOAT64)

    def dtype_of(self, value: Vector) -> DType:
        return DType(str(value.ty).partition("x")[0])

    def absolute(self, value: Vector) -> Vector:
        return _intrinsic(value.ty, "llvm.fabs", value)

    def sqrt(self, value: Vector) -> Vector:
        return _intrinsic(value.ty, "llvm.sqrt", value)

    def any_fails(self, holds: Any, count: int) -> Any:
        """Whether a comparison of vectors is false in one of its first `count` lanes."""
        no, yes = (self.constant(bits, INT32) for bits in (0, -1))
        fails = self.first_lanes(self.select(holds, no, yes), count, no)
        return _intrinsic("int32", "llvm.vector.reduce.or", fails) < 0

    def reinterpret(self, dtype: str, value: Vector) -> Vector:
        return tirx.reinterpret(f"{dtype}x{self.lanes}", value)

    def shuffle(self, vectors: Sequence[Vector], lanes: Sequence[int]) -> Vector:
        return self.let(tirx.Shuffle(list(vectors), list(lanes)))

    def cell(self, value: Vector) -> Cell:
        cell = Cell(self._allocate(1, str(value.ty)))
        self.assign(cell, value)
        return cell

    def assign(self, cell: Cell, value: Vector) -> None:
        self.add(tirx.BufferStore(cell.buffer, value, [0]))

    # Memory

    def stack(self, elements: int, dtype: DType = FLOAT32) -> Pointer:
        return Pointer(self._allocate(elements, dtype.storage), dtype)

    def load(self, source: Pointer, count: int | None = None, skip: int = 0) -> Vector:
        """One vector. Lanes below `skip` and from `count` on are zero, and not read from memory."""
        count = self.lanes if count is None else min(count, self.lanes)
        if count <= max(skip, 0):
            return self.constant(0, source.dtype.wide)
        if source.dtype == INT4:
            bytes_ = self.load(source.raw, count // 2)
            return self._convert(self._halves(bytes_, self.lanes), INT8, INT32)
        if count == self.lanes and skip <= 0:
            value = tirx.BufferLoad(source.buffer, [self._ramp(source)])
        else:
            zero = self.constant(0, source.dtype.storage)
            value = _intrinsic(
                zero.ty, "llvm.masked.load", self._address(source), self._mask(count, skip), zero
            )
        return self.let(self._convert(value, source.dtype, source.dtype.wide))

    def load_index(self, source: Pointer) -> Index:
        value = tirx.BufferLoad(source.buffer, [self._index(source.offset)])
        return self.let(tirx.Cast("int64", value))

    def broadcast(self, source: Pointer) -> Vector:
        value = tirx.BufferLoad(source.buffer, [self._index(source.offset)])
        spread = tirx.Broadcast(value, self.lanes)
        return self.let(self._convert(spread, source.dtype, source.dtype.wide))

    def store(self, to: Pointer, value: Vector, count: int | None = None) -> None:
        value = self._convert(value, self.dtype_of(value), to.dtype)
        if count is None or count >= self.lanes:
            self.add(tirx.BufferStore(to.buffer, value, [self._ramp(to)]))
        elif self.target.isa == "avx2":  # AMD's cores take some twenty cycles for a masked store
            self.store_lanes(to, value, range(count))
        else:
            arguments = value, self._address(to), self._mask(count)
            self.add(tirx.Evaluate(_intrinsic("void", "llvm.masked.store", *arguments)))

    def store_lanes(self, to: Pointer, value: Vector, lanes: range) -> None:
        part = self.shuffle([value], lanes)
        self.add(tirx.BufferStore(to.buffer, part, [self._ramp(to, len(lanes))]))

    def load_words(self, source: Pointer, words: int, element: DType | None = None) -> Vector:
        """So many words of 32 bits, as int32. Each holds several values, widened to `element`."""
        element = element or source.dtype
        count = words * 4 // element.nbytes
        if source.dtype == INT4:
            bytes_ = tirx.BufferLoad(source.buffer, [self._ramp(source.raw, count // 2)])
            value = self._halves(bytes_, count)
        else:
            value = tirx.BufferLoad(source.buffer, [self._ramp(source, count)])
        if element != source.dtype:
            value = tirx.Cast(f"{element}x{count}", value)
        return self.let(tirx.reinterpret(f"int32x{words}" if words > 1 else "int32", value))

    def spread(self, word: Any) -> Vector:
        return self.let(tirx.Broadcast(word, self.lanes))

    def store_bits(self, to: Pointer, value: Vector, bits: int = 32) -> None:
        """Stores the low `bits` of each lane as they are, over as many elements as they fill."""
        to = to.raw
        count = self.lanes * bits // to.dtype.bits
        value = tirx.Cast(f"int{bits}x{self.lanes}", value) if bits < 32 else value
        value = tirx.reinterpret(f"{to.dtype.storage}x{count}", value)
        self.add(tirx.BufferStore(to.buffer, value, [self._ramp(to, count)]))

    def prefetch(self, at: Pointer, level: int = 1) -> None:
        """Asks for a cache line in L1 or L2. The address need not be valid."""
        arguments = self._address(at), 0, 4 - level, 1
        self.add(tirx.Evaluate(_intrinsic("void", "llvm.prefetch", *arguments)))

    def _halves(self, bytes_: Vector, count: int) -> Vector:
        """The first so many int4 values in some bytes, as int8."""
        half = count // 2
        pairs = self.let(tirx.Cast(f"int16x{half}", self.shuffle([bytes_], range(half))))
        four, masks = (tirx.Broadcast(tirx.const(n, "int16"), half) for n in (4, 0x0F0F))
        unsigned = tirx.reinterpret(f"int8x{count}", (pairs | pairs << four) & masks)
        eight = tirx.Broadcast(tirx.const(8, "int8"), count)
        return self.let((unsigned ^ eight) - eight)

    def _convert(self, value: Vector, have: DType, want: DType) -> Vector:
        if have == want:
            return value
        if have == BFLOAT16:
            bits = tirx.Cast(f"uint32x{self.lanes}", value) << self.constant(16, "uint32")
            return self.reinterpret(FLOAT32, bits)
        if want != BFLOAT16:
            return tirx.Cast(f"{want}x{self.lanes}", value)
        # To the nearest, and a tie to the even one. The carry would turn some NaNs into numbers.
        number = partial(self.constant, dtype="uint32")
        bits = self.reinterpret("uint32", value := self.let(value))
        rounded = (bits + number(0x7FFF) + (bits >> number(16) & number(1))) >> number(16)
        return tirx.Cast(
            f"uint16x{self.lanes}", self.select(tirx.EQ(value, value), rounded, number(0x7FC0))
        )

    def _ramp(self, pointer: Pointer, count: int | None = None) -> Any:
        start = self._index(pointer.offset)
        return start if count == 1 else tirx.Ramp(start, self._index(1), count or self.lanes)

    def _mask(self, count: int, skip: int = 0) -> Any:
        lane = tirx.Ramp(0, 1, self.lanes)
        return tirx.And(lane >= self.constant(skip, "int32"), lane < self.constant(count, "int32"))

    def _open_function(self, kinds: Sequence[DType | None]) -> tuple[list[Any], list[Any]]:
        """Its variables, and what each stands for: a pointer to that kind, or for None an index."""
        variables = [
            tirx.Var("a", pointer_type(kind.storage) if kind else "int64") for kind in kinds
        ]
        self._blocks.append([])
        return variables, [
            self._declare(variable, kind) if kind else variable
            for variable, kind in zip(variables, kinds, strict=True)
        ]


@lru_cache(128)
def _shared(
    target: Target, body: Callable[..., None], *arguments: Any, **constants: Any
) -> _Function:
    code = Code(target)
    function = code._written(partial(body, code, **constants), arguments)
    assert not any((code._functions, code.instructions, getattr(body, "__closure__", None)))
    return function
