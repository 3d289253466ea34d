"""What rlens-cc changes in whole files with no counts and no timing. It must be quick to import.

Nothing times these for the user, so each has gained over all the training and validation programs.
"""

from typing import Any

# Each of these gains too little to be seen alone, and together they gain on most programs.
TOGETHER = {
    "inline-threshold": "450",
    "inlinehint-threshold": "800",
    "unroll-threshold-aggressive": "600",
    "force-precise-rotation-cost": "true",
    "tail-dup-size": "12",
    "tail-dup-placement-aggressive-threshold": "24",
    "slp-threshold": "12",
}
# A jump on a 32-byte boundary is decoded anew each time. Measured on Skylake.
_SLOW_JUMPS = "skylake", "skylake-avx512", "cascadelake", "cooperlake"
# Measured on Zen 3 and Zen 5.
_OTHER_X86 = (
    *("haswell", "broadwell", "icelake-client", "icelake-server", "tigerlake"),
    *("alderlake", "raptorlake", "sapphirerapids", "emeraldrapids"),
    *("znver2", "znver3", "znver4", "znver5", "x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"),
)
BY_CPU: dict[str, dict[str, Any]] = {  # fields of a request to rlens-llc
    **{cpu: {"align_branches": True} for cpu in _SLOW_JUMPS},
    **{cpu: {"options": TOGETHER} for cpu in _OTHER_X86},
}
