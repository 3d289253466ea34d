"""Writes TVM's tensor IR (TIR) statement by statement.

Templates use this in place of `tvm.s_tir.Schedule` because edge tiles, packing inside a tile and
per-thread scratch have no scheduling primitive.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Any

from rlens_tvm.backends.lazy_tvm import ir, tirx
from rlens_tvm.ir.dtypes import INT4, DType

Index = Any  # an int, or an integer expression
_UNBOUNDED = (1 << 50,)


@dataclass(frozen=True)
class Pointer:
    """Its offset counts elements, and for int4 it must be even."""

    buffer: Any
    dtype: DType
    offset: Index = 0

    def __add__(self, elements: Index) -> "Pointer":
        return Pointer(self.buffer, self.dtype, self.offset + elements)

    @property
    def raw(self) -> "Pointer":
        """The same memory, read as its bits if its type is one that TVM's buffers lack."""
        offset = self.offset >> 1 if self.dtype == INT4 else self.offset
        return Pointer(self.buffer, DType(self.dtype.storage), offset)


@lru_cache(4096)
def _number(dtype: str, value: int) -> Any:
    return tirx.IntImm(dtype, value)


@cache
def pointer_type(dtype: str, scope: str = "global") -> Any:
    return ir.PointerType(ir.PrimType(dtype), scope)


class Statements:
    def __init__(self, index_type: str) -> None:
        self._index_type = index_type
        self._blocks: list[list[Any]] = []

    def add(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    @contextmanager
    def loop(self, count: Index, *, unroll: bool = False) -> Iterator[Index]:
        if isinstance(count, int) and count == 1:
            yield 0
            return
        variable, extent = tirx.Var("i", self._index_type), self._index(self.let(count))
        self._blocks.append([])
        yield variable
        kind = tirx.ForKind.UNROLLED if unroll else tirx.ForKind.SERIAL
        self.add(tirx.For(variable, self._index(0), extent, kind, self._close_block()))

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        self._blocks.append([])
        yield
        block = self._close_block()
        if not isinstance(condition, bool):
            self.add(tirx.IfThenElse(condition, block, None))
        elif condition:
            self.add(block)

    def cases(self, condition: Any) -> Iterator[bool]:
        """Yields True inside the `if` and False inside the `else`; just one for a plain bool."""
        if isinstance(condition, bool):
            yield condition
            return
        branches = []
        for holds in (True, False):
            self._blocks.append([])
            yield holds
            branches.append(self._close_block())
        self.add(tirx.IfThenElse(condition, *branches))

    def let(self, value: Any) -> Any:
        """Evaluates `value` here and once."""
        if isinstance(value, int):
            return value
        variable = tirx.Var("v", value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def divide(self, value: Index, by: Index) -> tuple[Index, Index]:
        """Quotient and remainder of a value that is not negative."""
        if isinstance(by, int) and (isinstance(value, int) or by == 1):
            return divmod(value, by) if isinstance(value, int) else (value, 0)
        value, by = self._index(value), self._index(by)
        return self.let(tirx.truncdiv(value, by)), tirx.truncmod(value, by)

    def cover(self, value: Index, by: Index) -> Index:
        """How many steps of `by` it takes."""
        return self.divide(value + by - 1, by)[0]

    def minimum(self, a: Any, b: Any) -> Any:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.let(tirx.min(a, b))

    def maximum(self, a: Any, b: Any) -> Any:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.let(tirx.max(a, b))

    def all(self, *conditions: Any) -> Any:
        unknown = [condition for condition in conditions if not isinstance(condition, bool)]
        if any(condition is False for condition in conditions):
            return False
        return reduce(tirx.And, unknown) if unknown else True

    def _index(self, value: Index) -> Any:
        return _number(self._index_type, value) if isinstance(value, int) else value

    def _address(self, pointer: Pointer) -> Any:
        return tirx.address_of(tirx.BufferLoad(pointer.buffer, [self._index(pointer.raw.offset)]))

    def _allocate(self, elements: int, dtype: str, scope: str = "local") -> Any:
        buffer = tirx.decl_buffer(
            (elements,), dtype, scope.partition(".")[0], scope=scope, layout=None
        )
        self.add(tirx.AllocBuffer(buffer))
        return buffer

    def _declare(self, variable: Any, dtype: DType) -> Pointer:
        # Unless told, TVM would assume an alignment of 64 bytes.
        buffer = tirx.decl_buffer(
            _UNBOUNDED, dtype.storage, "p", data=variable, data_alignment=dtype.nbytes, layout=None
        )
        self.add(tirx.DeclBuffer(buffer, data=variable))
        return Pointer(buffer, dtype)

    def _close_block(self) -> Any:
        block = self._blocks.pop()
        return tirx.SeqStmt(block) if len(block) > 1 else block[0] if block else tirx.Evaluate(0)
