// Counts from a run: the code that takes them, and their way back into the IR.
//
// A function's counts are its calls, and then, for each branch, switch and select in order, how
// often each of its ways was taken.
#pragma once

#include "llvm/IR/Module.h"

namespace rlens {

size_t countersIn(llvm::Function &F);

/// Makes the functions count, one after another from counter `First` of the file that the variable
/// RLENS_COUNTS names. The file is mapped, so it needs no library and outlives any kind of exit.
void instrument(llvm::Module &Source, llvm::ArrayRef<llvm::Function *> Functions, uint64_t First);

void setWeights(llvm::Function &F, llvm::ArrayRef<uint64_t> Counts);

/// Tells the inliner and the rest from which count on a block is hot in the whole program.
void setHotCount(llvm::Module &Source, uint64_t Hot);

} // namespace rlens
