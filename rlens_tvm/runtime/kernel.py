"""Calls a tuned kernel from Python."""

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlens_tvm import _native
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.tensor import MAX_RANK, Tensor
from rlens_tvm.runtime.arrays import checked, is_torch, mark_changed
from rlens_tvm.support.errors import InputError

_run = _native.run


class Kernel:
    """What `load` returns. Arguments are NumPy, torch or DLPack tensors, with any strides."""

    def __init__(
        self,
        workload: str,
        tensors: tuple[Tensor, ...],
        library: Path,
        layout: Layout,
        threads: int,
        outputs: int = 1,
        fixed: tuple[int, ...] | None = None,
    ) -> None:
        """`fixed` are the inputs that a user's operator packs. A spec's follow from their names."""
        self._workload, self._threads, self._path = workload, threads, library
        self._tensors, self._inputs, self._outputs = tensors, tensors[:-outputs], tensors[-outputs:]
        usual = (n for n, tensor in enumerate(self._inputs) if n and tensor.name != "residual")
        self._bound = tuple(usual) if fixed is None else fixed
        self._fixed = tuple(tensors[n] for n in self._bound)
        weights = (n for n, t in enumerate(tensors) if n == 1 or t.name in ("scales", "zeros"))
        self._packs = (tuple(weights) if fixed is None else fixed) if layout.packed_bytes else ()
        self._prepare(layout)

    def _prepare(self, layout: Layout) -> None:
        """Makes the `plan` of native/python.c."""
        self._library = ctypes.CDLL(str(self._path))
        entries = self._library[layout.pack], self._library[layout.run]
        words = [ctypes.cast(entry, ctypes.c_void_p).value for entry in entries]
        words += [layout.packed_bytes, layout.scratch_bytes, self._threads, layout.phases]
        words += [len(self._tensors), len(self._inputs)]
        for n, tensor in enumerate(self._tensors):
            letter, rank = np.dtype(tensor.dtype.storage).char, len(tensor.shape)
            words += [n in self._packs, ord(letter), rank, *tensor.shape, *[0] * (MAX_RANK - rank)]
        self._plan = struct.pack(f"{len(words)}Q", *words)

    @property
    def workload(self) -> str:
        return self._workload

    def __repr__(self) -> str:
        return f"<rlens_tvm.Kernel {self.workload}, threads={self._threads}>"

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Computes from the workload's inputs. Several outputs are a tuple, in `out` too."""
        if (
            out is not None
            and len(inputs) == len(self._inputs)
            and _run(self._plan, None, *inputs, out)
        ):
            return out
        self._count(inputs, self._inputs)
        return self._convert_and_run(None, inputs, out, inputs)

    def bind(self, *fixed: Any) -> Callable[..., Any]:
        """Takes the fixed inputs, and packs them once.

        A spec's are all but the data and any residual. Later changes to them have no effect.
        """
        self._require_weights(fixed)
        given = dict(zip(self._bound, map(_contiguous, fixed, self._fixed), strict=True))
        packed = _native.pack(self._plan, *(given[n] for n in self._packs)) if self._packs else None
        kept = {n: None if n in self._packs else array.copy() for n, array in given.items()}
        first, count, values = self._bound[0], len(self._inputs) - len(kept), tuple(kept.values())
        is_one_run = self._bound[-1] - first < len(kept)

        def layer(*others: Any, out: Any = None) -> Any:
            """A kernel with its fixed inputs in place: call it with the others."""
            if len(others) != count:
                self._count_unbound(*others)
            if is_one_run:
                inputs = others[:first] + values + others[first:]
            else:
                rest = iter(others)
                inputs = tuple(
                    kept[n] if n in kept else next(rest) for n in range(len(self._inputs))
                )
            if out is not None and _run(self._plan, packed, *inputs, out):
                return out
            return self._convert_and_run(packed, inputs, out, others)

        return layer

    def tvm_module(self) -> Any:
        """As a TVM module, whose "main" takes the inputs and then the outputs.

        What its `export_library` writes loads in stock TVM, and needs nothing of this package.
        """
        from rlens_tvm.interop.tvm_module import of_artifact

        return of_artifact(self._path.parent, self._path.stem, self._threads)

    def _require_weights(self, fixed: tuple[Any, ...]) -> None:
        if not self._fixed:
            raise ValueError(f"{self.workload} has no weights to bind")
        self._count(fixed, self._fixed)

    def _count_unbound(self, *given: Any) -> None:
        self._count(given, tuple(t for n, t in enumerate(self._inputs) if n not in self._bound))

    def _count(self, given: Sequence[Any], wanted: tuple[Tensor, ...]) -> None:
        if len(given) != len(wanted):
            names = ", ".join(tensor.name for tensor in wanted)
            raise ValueError(f"expected {len(wanted)} arrays ({names}), got {len(given)}")

    def _convert_and_run(
        self, packed: object, inputs: tuple[Any, ...], out: Any, free: tuple[Any, ...]
    ) -> Any:
        """New results are arrays of the kind of the first `free` input."""
        arrays = [
            None if packed is not None and number in self._packs else _contiguous(value, tensor)
            for number, (value, tensor) in enumerate(zip(inputs, self._inputs, strict=True))
        ]
        is_several, targets = len(self._outputs) > 1, []
        if out is not None:
            self._count(
                given := out if is_several and isinstance(out, tuple | list) else [out],
                self._outputs,
            )
            targets = list(map(checked, given, self._outputs))
            if not all(target.flags.writeable for target in targets):
                raise ValueError("out is read-only")
            for own in given:
                mark_changed(own)  # a torch tensor is no buffer, so it always comes this way
            if _run(self._plan, packed, *arrays, *targets):
                return out
        # There is no `out`, or it is strided or shares memory with an input.
        results = [np.empty(tensor.shape, tensor.dtype.storage) for tensor in self._outputs]
        if not _run(self._plan, packed, *arrays, *results):
            raise ValueError(f"the arrays cannot be passed to {self.workload}")
        for target, result in zip(targets, results, strict=False):
            target[...] = result
        if targets:
            return out
        made = tuple(map(partial(_like, (*free, None)[0]), results, self._outputs))
        return made if is_several else made[0]


class KernelForElsewhere(Kernel):
    """One that this CPU may be unable to run. It serves only for `tvm_module`."""

    def _prepare(self, layout: Layout) -> None:
        pass

    def __call__(self, *_: Any, out: Any = None) -> Any:
        raise InputError("this kernel was loaded with here=False, and has only tvm_module()")

    bind = __call__


def _like(data: Any, result: NDArray[Any], tensor: Tensor) -> Any:
    """In the kind of array that the data came in."""
    if is_torch(data):
        torch = sys.modules["torch"]
        return torch.from_numpy(result).view(getattr(torch, tensor.dtype))
    is_named = isinstance(data, np.ndarray) and str(data.dtype) == tensor.dtype
    return result.view(data.dtype) if is_named else result


def _contiguous(value: Any, tensor: Tensor) -> NDArray[Any]:
    array = checked(value, tensor)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
