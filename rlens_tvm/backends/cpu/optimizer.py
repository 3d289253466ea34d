"""Takes a kernel from TIR to optimised LLVM IR, in TVM's helper process.

A template's function is optimised with no knowledge of the others, so its IR is kept for the
next kernel that has the same one.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from rlens_tvm.backends.codegen import to_llvm
from rlens_tvm.backends.function_cache import callees, definitions
from rlens_tvm.backends.lazy_tvm import ffi
from rlens_tvm.backends.llc import BUILD_TIMEOUT, Llc
from rlens_tvm.backends.llc_protocol import encode
from rlens_tvm.ir.target import Target

_MOST_KEPT = 200
_llc = Llc(BUILD_TIMEOUT)  # whoever asks the helper has a deadline of its own
_kept: dict[Hashable, str] = {}  # from the least recently used


def optimize(bitcode: bytes, target: Target, exports: Sequence[str], **fields: Any) -> str:
    return _llc.optimize(target, bitcode=encode(bitcode), exports=exports, **fields)


def optimize_each(
    functions: Mapping[str, Any], target: Target, exports: Sequence[str], **fields: Any
) -> str:
    """The module has nothing but definitions, each of which stands alone."""
    keys = {n: (ffi.StructuralKey(f), target, fields["in_order"]) for n, f in functions.items()}
    found = {name: _kept.pop(key, "") for name, key in keys.items()}
    if new := {name: functions[name] for name in found if not found[name]}:
        found |= definitions(_unnumbered(optimize(to_llvm(new, target), target, [*new], **fields)))
    _kept.update((keys[name], found[name]) for name in keys)
    for key in list(_kept)[:-_MOST_KEPT]:
        del _kept[key]

    reached = list(exports)
    for name in reached:
        reached += callees(found[name], found) - set(reached)
    return "".join(
        f"\ndefine {'internal ' * (name not in exports)}{found[name]}" for name in sorted(reached)
    )


def _unnumbered(ir: str) -> str:
    """Writes attributes and metadata out where they are used, since their numbers will not last."""
    numbered = dict(re.findall(r"\nattributes (#\d+) = \{ (.*) \}", ir))
    numbered |= re.findall(r"\n(!\d+) = (.*)", ir)
    return re.sub(r" ([#!]\d+)", lambda found: f" {numbered[found[1]]}", ir)
