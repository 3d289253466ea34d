"""Makes CUDA source of a GPU template. It runs in TVM's helper process."""

from importlib import resources
from typing import Any

from rlens_tvm.backends.built import PACK, RUN, Generated
from rlens_tvm.backends.codegen import to_cuda
from rlens_tvm.backends.cuda.candidate import HINTED
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.launcher import JOIN
from rlens_tvm.backends.cuda.template import GpuTemplate


def generate(template: GpuTemplate[Any]) -> Generated:
    if template.obstacle:
        raise ValueError(template.obstacle)
    tensors, kernels, scratch = template.workload.tensors, {}, template.scratch
    # Edge tiles and padding compute offsets past a tensor's end, which must not overflow either.
    largest = max(scratch.elements, *(tensor.size for tensor in tensors))
    index_type, dtypes = "int32" if largest < 1 << 29 else "int64", [t.dtype for t in tensors]
    launches, partial_sums = [template.pack_launch, template.launch], None
    if template.packed.elements:
        template.pack(grid := Grid(template.pack_launch, [dtypes[1]] * 2, index_type))
        kernels[PACK] = grid.finish(PACK)
    if scratch.elements:
        partial_sums = scratch.dtype
        launches.append(template.join_launch)
        template.join(grid := Grid(launches[-1], dtypes, index_type, partial_sums))
        kernels[RUN + JOIN] = grid.finish(RUN + JOIN)
    template.run(grid := Grid(template.launch, dtypes, index_type, partial_sums))
    kernels[RUN] = grid.finish(RUN)
    prelude = (resources.files("rlens_tvm.backends.cuda") / "prelude.cuh").read_text("utf-8")
    source = f"{prelude}\n{to_cuda(kernels, template.target)}"
    return Generated(source, HINTED, scratch.elements * scratch.dtype.nbytes, launches=launches)
