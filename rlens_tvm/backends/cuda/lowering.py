"""Makes CUDA source of a GPU template. It runs in TVM's helper process."""

from importlib import resources
from typing import Any

from rlens_tvm.backends.built import PACK, RUN, Generated
from rlens_tvm.backends.codegen import to_cuda
from rlens_tvm.backends.cuda.building import HINTED
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.template import GpuTemplate


def generate(template: GpuTemplate[Any]) -> Generated:
    if template.obstacle:
        raise ValueError(template.obstacle)
    tensors, kernels = template.workload.tensors, {}
    # Edge tiles and padding compute offsets past a tensor's end, which must not overflow either.
    index_type = "int32" if max(tensor.size for tensor in tensors) < 1 << 29 else "int64"
    if template.packed.elements:
        template.pack(grid := Grid(template.pack_launch, [tensors[1].dtype] * 2, index_type))
        kernels[PACK] = grid.finish(PACK)
    template.run(grid := Grid(template.launch, [tensor.dtype for tensor in tensors], index_type))
    kernels[RUN] = grid.finish(RUN)
    prelude = (resources.files("rlens_tvm.backends.cuda") / "prelude.cuh").read_text("utf-8")
    source = f"{prelude}\n{to_cuda(kernels, template.target)}"
    return Generated(source, HINTED, launches=[template.pack_launch, template.launch])
