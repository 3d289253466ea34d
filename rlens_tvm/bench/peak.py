"""A loop of nothing but independent multiply-adds: the most that one core can compute."""

import ctypes
import tempfile
from collections.abc import Callable
from functools import cache

from rlens_tvm.backends.linker import compile_c, link
from rlens_tvm.ir.target import Target

_TURNS = 100_000
# One multiply-add into register {0}, and how many such chains hide the latency.
_STEPS = {
    "avx512": ("vfmadd231ps %%zmm15, %%zmm15, %%zmm{0}", 14),
    "avx2": ("vfmadd231ps %%ymm15, %%ymm15, %%ymm{0}", 14),
    "generic": ("mulps %%xmm15, %%xmm{0}; addps %%xmm15, %%xmm{0}", 14),
    "neon": ("fmla v{0}.4s, v31.4s, v31.4s", 24),
}


@cache
def peak_loop(target: Target) -> tuple[Callable[[], object], int]:
    """A call of the loop, and the floating-point operations in it."""
    step, chains = _STEPS[target.isa]
    arm = target.arch == "aarch64"
    names = [f"v{n}" for n in range(32)] if arm else [f"xmm{n}" for n in range(16)]
    # Whatever the registers held might be denormal, which is slow.
    clear = [f"movi {n}.4s, #0" if arm else f"xorps %%{n}, %%{n}" for n in names]
    wide = target.isa.startswith("avx")
    loop = ["1:", *(step.format(n) for n in range(chains))]
    loop += ["subs %0, %0, #1", "b.ne 1b"] if arm else ["dec %0", "jnz 1b"]
    lines = ["vzeroall", *loop, "vzeroupper"] if wide else clear + loop
    text, clobbered = "\\n".join(lines), ", ".join(f'"{name}"' for name in names)
    source = f"""__attribute__((visibility("default"))) void peak(void) {{
      long turns = {_TURNS};
      __asm__ volatile("{text}" : "+r"(turns) : : "cc", {clobbered});
    }}"""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(link([compile_c(source, target.arch)]))
        file.flush()
        return ctypes.CDLL(file.name).peak, 2 * target.lanes * chains * _TURNS
