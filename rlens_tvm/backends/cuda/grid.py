"""Writes one CUDA kernel, from the point of view of one of its threads."""

from collections.abc import Sequence
from typing import Any

from rlens_tvm.backends.lazy_tvm import ir, tirx
from rlens_tvm.backends.statements import Index, Pointer, Statements, pointer_type
from rlens_tvm.ir.dtypes import FLOAT32, DType
from rlens_tvm.ir.gpu import STATIC_SHARED_BYTES, VECTOR_BYTES, Launch

Value = Any  # a float32 or int32 expression


def _stored(dtype: DType) -> DType:
    """A narrow float is held as its bits, which need no header of CUDA's."""
    return DType(f"uint{dtype.bits}") if dtype.is_narrow else dtype


class Grid(Statements):
    """Arithmetic has 32 bits; narrower types exist only in memory. `call` calls prelude.cuh."""

    def __init__(
        self, launch: Launch, dtypes: Sequence[DType], index_type: str, scratch: DType | None = None
    ) -> None:
        dtypes = [*dtypes, scratch] if scratch else dtypes
        super().__init__(index_type)
        self.launch = launch
        self._blocks.append([])
        self._parameters = [tirx.Var("a", pointer_type(_stored(d))) for d in dtypes]
        self.tensors = [
            Pointer(self._declare(variable, _stored(dtype)).buffer, dtype)
            for variable, dtype in zip(self._parameters, dtypes, strict=True)
        ]
        if scratch:
            self.scratch = self.tensors.pop()
        self._axes = [tirx.Var(name, "int32") for name in ("blockIdx.x", "threadIdx.x")]
        self.block, self.thread = (self.let(axis.astype(index_type)) for axis in self._axes)
        if launch.shared_bytes:
            scope = "shared" if launch.shared_bytes <= STATIC_SHARED_BYTES else "shared.dyn"
            self._shared = self._allocate(launch.shared_bytes // 4, FLOAT32, scope)

    def finish(self, name: str) -> Any:
        body = self._close_block()
        for axis, extent in zip(self._axes, self.launch, strict=False):
            bound = tirx.IterVar(ir.Range(0, extent), axis, 1, axis.name)
            body = tirx.AttrStmt(bound, "thread_extent", extent, body)
        attributes = {"global_symbol": name, "tirx.noalias": True, "calling_conv": 2}
        return tirx.PrimFunc(self._parameters, body).with_attr(attributes)

    def shared(self, dtype: DType) -> Pointer:
        """The start of the block's shared memory. Every call gives the same bytes."""
        return self.pin(Pointer(self._shared, FLOAT32), dtype)

    def pin(self, at: Pointer, dtype: DType | None = None) -> Pointer:
        """Works out an address here and once, so that constant offsets from it cost nothing."""
        stored = _stored(dtype := dtype or at.dtype)
        address = self.let(tirx.reinterpret(pointer_type(stored), self._address(at)))
        return Pointer(self._declare(address, stored).buffer, dtype)

    def registers(self, count: int, dtype: DType = FLOAT32, fill: float | None = None) -> Pointer:
        """An array that stays in registers as long as only unrolled loops index it."""
        array = Pointer(self._allocate(count, _stored(dtype)), dtype)
        if fill is not None:
            with self.loop(count, unroll=True) as i:
                self.write(array + i, tirx.const(fill, dtype.wide))
        return array

    def constant(self, value: float) -> Value:
        return tirx.const(value, FLOAT32)

    def read(self, at: Pointer) -> Value:
        value = tirx.BufferLoad(at.buffer, [self._index(at.offset)])
        if at.dtype.is_narrow:
            return tirx.call_extern(FLOAT32, f"from_{at.dtype}", value)
        return value.astype(at.dtype.wide)

    def write(self, at: Pointer, value: Value) -> None:
        if at.dtype.is_narrow:
            value = tirx.call_extern(_stored(at.dtype), f"to_{at.dtype}", value)
        self.add(
            tirx.BufferStore(at.buffer, value.astype(_stored(at.dtype)), [self._index(at.offset)])
        )

    def increase(self, cell: Pointer, by: Value) -> None:
        self.write(cell, self.read(cell) + by)

    def multiply_add(self, cell: Pointer, a: Pointer, b: Pointer) -> None:
        x, y, total = map(self.read, (a, b, cell))
        self.write(cell, self.apply("fmaf", x, y, total) if cell.dtype.is_float else x * y + total)

    def move(self, to: Pointer, source: Pointer, count: int, valid: Any = True) -> None:
        """Copies that many elements as one vector, or zeros where the source is not valid."""
        self.call(f"move<{count * to.dtype.nbytes}>", to, source, valid)

    def copy(self, to: Pointer, source: Pointer, count: int) -> None:
        """In as few vectors as it takes. The count is a power of two, and both are aligned."""
        width = min(count, VECTOR_BYTES // to.dtype.nbytes)
        for first in range(0, count, width):
            self.move(to + first, source + first, width)

    def start_copy(self, to: Pointer, source: Pointer, count: int, valid: Any) -> None:
        """Like `move`, into shared memory and in the background."""
        if valid is not True:  # the address is translated even if no byte is read
            offset = tirx.Select(valid, self._index(source.offset), self._index(0))
            source = Pointer(source.buffer, source.dtype, offset)
        self.call(f"start_copy<{count * to.dtype.nbytes}>", to, source, valid)

    def barrier(self) -> None:
        self.call("__syncthreads")

    def call(self, name: str, *arguments: Any) -> None:
        values = [self._address(a) if isinstance(a, Pointer) else a for a in arguments]
        self.add(tirx.Evaluate(tirx.call_extern("void", name, *values)))

    def apply(self, name: str, *arguments: Value | Index, gives: DType = FLOAT32) -> Value:
        return tirx.call_extern(gives, name, *arguments)
