"""TVM's code generator: tensor IR in, LLVM bitcode or CUDA source out."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from rlens_tvm.backends.lazy_tvm import tvm
from rlens_tvm.ir.target import Target

_KERNEL = 'extern "C" __global__'


@lru_cache(16)
def tvm_target(target: Target, **options: Any) -> Any:
    if target.gpu:
        return tvm.target.Target({"kind": "cuda", "arch": target.mcpu})
    known = tvm.target.codegen.llvm_is_valid_cpu(target.mcpu, target.triple)
    # TVM's LLVM is older than ours and may not know the newest CPUs; their features will do.
    mattr = target.mattr if known else (*(f"+{name}" for name in target.features), *target.mattr)
    fallback = "x86-64" if target.arch == "x86_64" else "generic"
    fields = {"mtriple": target.triple, "mcpu": target.mcpu if known else fallback}
    return tvm.target.Target({"kind": "llvm", **fields, "mattr": list(mattr), **options})


def to_optimized_llvm(functions: Mapping[str, Any], target: Target) -> bytes:
    """For TIR that is written to be finished by TVM's intrinsics and LLVM optimiser."""
    machine = tvm_target(target)
    return _generate(tvm.tirx.transform.LowerIntrin()(_module(functions, machine)), machine)


def to_llvm(functions: Mapping[str, Any], target: Target) -> bytes:
    """Unoptimised IR with C calling conventions. TVM's own optimiser would undo the schedule."""
    plain = tvm_target(target, **{"opt-level": 0})
    return _generate(_module(functions, plain), plain)


def to_cuda(functions: Mapping[str, Any], target: Target) -> str:
    """The kernels alone. TVM's preamble needs the headers of a CUDA toolkit."""
    machine = tvm_target(target)
    module = tvm.get_global_func("target.build.cuda")(_module(functions, machine), machine)
    source = str(module.inspect_source())
    lines = source[source.index(_KERNEL) :].splitlines(keepends=True)
    return "".join(
        line for line in lines if not (line.startswith(_KERNEL) and line.endswith(";\n"))
    )


def _module(functions: Mapping[str, Any], machine: Any) -> Any:
    return tvm.IRModule({name: f.with_attr("target", machine) for name, f in functions.items()})


def _generate(module: Any, machine: Any) -> bytes:
    """Its text would be mostly debug information, and slow to write and to read."""
    built, (source, sink) = tvm.get_global_func("target.build.llvm")(module, machine), os.pipe()
    with open(source, "rb") as pipe, ThreadPoolExecutor(1) as thread:  # a disk could be full
        content = thread.submit(pipe.read)
        with open(sink, "wb"):
            built.write_to_file(f"/proc/self/fd/{sink}", "bc")
        return content.result()
