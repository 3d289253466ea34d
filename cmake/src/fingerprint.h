// Tells whether a function is still the one that some advice was found for.
#pragma once

#include "llvm/IR/Function.h"

namespace rlens {

/// A hash of what the function does. Its folder, its line numbers, debug information and the rest
/// of its file are left out.
std::string fingerprint(const llvm::Function &F);

} // namespace rlens
