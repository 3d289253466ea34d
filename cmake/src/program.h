// The optimiser of a program's files, and its parts.
#pragma once

#include "protocol.h"

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

namespace rlens {

// fingerprint.cc: tells whether a function is still the one that some advice was found for.

/// A hash of what the function does. Its folder, its line numbers, debug information and the rest
/// of its file are left out.
std::string fingerprint(const llvm::Function &F);

// rounding.cc: keeps floating-point results the same under any advice.

/// Whether the source leaves LLVM no freedom over results, as -ffast-math and some pragmas do.
bool isExact(llvm::Module &Source);

/// LLVM rounds `a * b + c` and libm's functions in one way when it sees constants, and the running
/// code may in another. Inlining and unrolling show it new constants, so this settles each now.
void pinRounding(llvm::Module &Source, const llvm::TargetMachine &Machine);

// counts.cc: the code that takes counts from a run, and their way back into the IR.
//
// A function's counts are its calls, and then, for each branch, switch and select in order, how
// often each of its ways was taken.

size_t countersIn(llvm::Function &F);

/// Makes the functions count, one after another from counter `First` of the file that the variable
/// RLENS_COUNTS names. The file is mapped, so it needs no library and outlives any kind of exit.
void instrument(llvm::Module &Source, llvm::ArrayRef<llvm::Function *> Functions, uint64_t First);

void setWeights(llvm::Function &F, llvm::ArrayRef<uint64_t> Counts);

/// Tells the inliner and the rest from which count on a block is hot in the whole program.
void setHotCount(llvm::Module &Source, uint64_t Hot);

// sites.cc: questions and advice on the calls and loops of a function, as its source has them.

/// About how many IR instructions it ran, by the counts that it carries.
double heatOf(llvm::Function &F);

/// Adds the `calls` and `loops` that can take advice, with how often each ran.
void describeSites(llvm::Function &F, llvm::json::Object &Report);

/// Advice for a site that cannot take it is left out: another function's edit may be the cause.
void adviseSites(llvm::Function &F, const SourceAdvice &Given);

/// Asks the code generator to start every loop on a multiple of `Bytes`.
void alignLoops(llvm::Function &F, int Bytes);

// program.cc: LLVM's own optimiser as clang runs it, with advice to its passes.

/// Puts what it found in `Reply`, and the advice that is the back end's in `R`.
void optimizeProgram(llvm::Module &Source, llvm::TargetMachine &Machine, Request &R,
                     llvm::json::Object &Reply);

/// Makes a trap of each function that the request's `only` leaves out, so that it costs no time.
void keepOnly(llvm::Module &Source, const Request &R);

} // namespace rlens
