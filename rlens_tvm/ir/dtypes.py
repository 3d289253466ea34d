"""The number types of kernels, functions and models, a row for each."""

from enum import StrEnum
from typing import Any, Self

import numpy as np

Array = np.typing.NDArray[Any]


class DType(StrEnum):
    """It is also its own name, as NumPy, torch, TVM and our files spell it.

    A row gives the name, the bits in all and in the mantissa, LLVM's name unless it is a plain
    integer, the types in an exported class and in a model's own loops, and other spellings.
    """

    FLOAT32 = "float32", 32, 23, "float", "float", "float", ("fp32", "f32")
    FLOAT16 = "float16", 16, 10, "half", "std::uint16_t", "", ("fp16", "f16", "half")
    BFLOAT16 = "bfloat16", 16, 7, "bfloat", "std::uint16_t", "unsigned short", ("bf16",)
    FLOAT64 = "float64", 64, 52, "double"
    INT4 = "int4", 4  # only weights have it; the first of two is a byte's low half
    INT8 = "int8", 8, 0, "", "std::int8_t", "signed char", ("i8", "s8")
    INT16 = "int16", 16, 0, "", "std::int16_t", "short"
    INT32 = "int32", 32, 0, "", "std::int32_t", "int", ("i32", "s32")
    INT64 = "int64", 64, 0, "", "std::int64_t", "long"
    UINT8 = "uint8", 8, 0, "", "std::uint8_t", "unsigned char", ("u8",)
    UINT16 = "uint16", 16, 0, "", "std::uint16_t", "unsigned short"
    UINT32 = "uint32", 32, 0, "", "std::uint32_t", "unsigned"
    UINT64 = "uint64", 64, 0, "", "std::uint64_t", "unsigned long"
    BOOL = "bool", 8, 0, "i1", "bool", "unsigned char"  # only models have it

    def __new__(cls, name: str, *_: Any) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(
        self,
        name: str,
        bits: int = 0,
        mantissa: int = 0,
        llvm: str = "",
        cpp: str = "",
        c: str = "",
        aliases: tuple[str, ...] = (),
    ) -> None:
        self.bits, self.mantissa = bits, mantissa
        self.nbytes = self.size(1)
        self.llvm, self.cpp, self.spellings = llvm or f"i{bits}", cpp, (name, *aliases)
        self.is_float, self.epsilon = mantissa > 0, 2.0**-mantissa if mantissa else 0.0
        self.bias = 2 ** (bits - mantissa - 2) - 1  # of a float's exponent
        self.is_narrow = self.is_float and bits < 32  # a kernel widens it, and sums in float32
        self.c, self.is_carried = c, bool(c) and not self.is_narrow  # between a model's steps
        # What holds it in NumPy and in TVM's buffers: itself, or else its bits.
        self.storage = name if hasattr(np, name) else f"uint{8 * self.nbytes}"

    def __repr__(self) -> str:
        return repr(self.value)

    def size(self, elements: int) -> int:
        """In bytes."""
        return -(-elements * self.bits // 8)

    def held_by(self, nbytes: int) -> int:
        return nbytes * 8 // self.bits

    @property
    def wide(self) -> "DType":
        """What a kernel holds it as, in a register."""
        return DType.FLOAT32 if self.is_float else DType.INT32

    def decode(self, bits: Array) -> Array:
        """Values in float64, from their bits."""
        if self == DType.BFLOAT16:
            return DType.FLOAT32.decode(bits.astype(np.uint32) << 16)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return bits.astype(f"u{self.nbytes}").view(self.storage).astype(np.float64)


FLOAT32, FLOAT16, BFLOAT16 = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16
INT4, INT8, UINT8, INT32 = DType.INT4, DType.INT8, DType.UINT8, DType.INT32
INT16, INT64, BOOL = DType.INT16, DType.INT64, DType.BOOL
SPELLINGS = {word: d for d in DType if d.bits >= 8 and d != BOOL for word in d.spellings}
FLOAT_DTYPES = FLOAT32, FLOAT16, BFLOAT16  # that kernels take; a C function may take any type
