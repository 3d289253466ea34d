// Keeps floating-point results the same under any advice.
#pragma once

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

namespace rlens {

/// Whether the source leaves LLVM no freedom over results, as -ffast-math and some pragmas do.
bool isExact(llvm::Module &Source);

/// LLVM rounds `a * b + c` and libm's functions in one way when it sees constants, and the running
/// code may in another. Inlining and unrolling show it new constants, so this settles each now.
void pinRounding(llvm::Module &Source, const llvm::TargetMachine &Machine);

} // namespace rlens
