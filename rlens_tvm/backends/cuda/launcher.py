"""Makes a compiled CUDA kernel into a host object that launches it through the driver."""

from collections.abc import Sequence

from rlens_tvm.backends.cuda.nvrtc import Compiled
from rlens_tvm.backends.linking import compile_c
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.gpu import Launch


def host_object(
    compiled: Compiled, layout: Layout, launches: Sequence[Launch], tensors: int, arch: str
) -> bytes:
    """`launches` are those of `pack` and `run`. With no blocks, there is nothing to pack."""
    entries = zip((layout.pack, layout.run), launches, strict=True)
    table = ", ".join('{{"{}", {}, {}, {}}}'.format(name, *launch) for name, launch in entries)
    source = f"""#define TENSORS {tensors}
#define PACK {layout.pack}
#define RUN {layout.run}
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
    return compile_c(source, arch, {"cubin": compiled.cubin, "ptx": compiled.ptx.encode()})
