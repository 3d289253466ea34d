"""Makes a compiled CUDA kernel into a host object that launches it through the driver."""

from rlens_tvm.backends.built import Lowered
from rlens_tvm.backends.cuda.nvrtc import Cubin
from rlens_tvm.backends.linker import compile_c
from rlens_tvm.ir.binary import WITH_SCRATCH
from rlens_tvm.ir.gpu import Launch, generation

JOIN = "_join"  # after `run`'s name, for the kernel that adds up the parts of a split sum


def entries(lowered: Lowered) -> dict[str, Launch]:
    """Its kernels by name. With no blocks, there is nothing to pack or to join."""
    layout = lowered.layout
    names = layout.pack, layout.run, layout.run + JOIN
    return dict(zip(names, (*lowered.launches, Launch(0, 0)), strict=False))


def host_object(compiled: Cubin, lowered: Lowered) -> bytes:
    layout, rows = lowered.layout, entries(lowered).items()
    table = ", ".join('{{"{}", {}, {}, {}}}'.format(name, *launch) for name, launch in rows)
    source = f"""#define TENSORS {lowered.tensors}
#define GENERATION {generation(lowered.target.mcpu)}
#define SCRATCH_BYTES {layout.scratch_bytes}
#define PACK {layout.pack}
#define RUN {layout.run}
#define RUN_IN {layout.run}{WITH_SCRATCH}
static _Alignas(16) const unsigned char cubin[] = {{
#embed "cubin"
}}, ptx[] = {{
#embed "ptx" suffix(, 0)
}};
static const struct {{
  const char *name;
  unsigned blocks, threads, shared_bytes;
}} launches[] = {{{table}}};
#include "cuda/launcher.h"
"""
    files = {"cubin": compiled.cubin, "ptx": compiled.ptx.encode()}
    return compile_c(source, lowered.target.arch, files)
