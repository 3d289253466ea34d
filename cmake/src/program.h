// LLVM's own optimiser, as clang runs it on a file of a program, with advice to its passes.
#pragma once

#include "protocol.h"

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

namespace rlens {

/// Puts what it found in `Reply`, and the advice that is the back end's in `R`.
void optimizeProgram(llvm::Module &Source, llvm::TargetMachine &Machine, Request &R,
                     llvm::json::Object &Reply);

/// Makes a trap of each function that the request's `only` leaves out, so that it costs no time.
void keepOnly(llvm::Module &Source, const Request &R);

} // namespace rlens
