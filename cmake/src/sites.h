// The calls and loops of a function as its source has them: the questions, and the advice.
#pragma once

#include "protocol.h"

#include "llvm/IR/Function.h"

namespace rlens {

/// About how many IR instructions it ran, by the counts that it carries.
double heatOf(llvm::Function &F);

/// Adds the `calls` and `loops` that can take advice, with how often each ran.
void describeSites(llvm::Function &F, llvm::json::Object &Report);

/// Advice for a site that cannot take it is left out: another function's edit may be the cause.
void adviseSites(llvm::Function &F, const SourceAdvice &Given);

/// Asks the code generator to start every loop on a multiple of `Bytes`.
void alignLoops(llvm::Function &F, int Bytes);

} // namespace rlens
