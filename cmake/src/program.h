// The optimiser of a program's files, and its parts.
#pragma once

#include "protocol.h"

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

namespace rlens {

// What marks the functions of a link-time build. The first is rlens-cc's: its source's name, a
// slash, and its flags. A part's copy of a large function is of use only if that is hot.
constexpr llvm::StringLiteral UnitAttribute = "rlens-unit", NameAttribute = "rlens-name",
                              LargeAttribute = "rlens-large";

/// Empty outside a link-time build.
inline std::string fileOf(const llvm::Function &F) {
  return F.getFnAttribute(UnitAttribute).getValueAsString().split('/').first.str();
}

/// The name that its source gave it.
inline llvm::StringRef nameOf(const llvm::Function &F) {
  llvm::Attribute Name = F.getFnAttribute(NameAttribute);
  return Name.isValid() ? Name.getValueAsString() : F.getName();
}

// fingerprint.cc: tells whether a function is still the one that some advice was found for.

/// A hash of what the function does. Its folder, its line numbers, debug information and the rest
/// of its file are left out.
std::string fingerprint(const llvm::Function &F);

// rounding.cc: keeps floating-point results the same under any advice.

/// Whether a pragma asks for vectors in a loop of floats, which lets LLVM reorder its sums.
bool asksToReorder(llvm::Module &Source);

/// LLVM rounds `a * b + c` and libm's functions in one way when it sees constants, and the running
/// code may in another. Inlining and unrolling show it new constants, so this settles each now,
/// unless flags such as -ffast-math leave that to LLVM.
void pinRounding(llvm::Module &Source, const llvm::TargetMachine &Machine);

// counts.cc: the code that takes counts from a run, and their way back into the IR.
//
// A function's counts are its calls, and then, for each branch, switch and select in order, how
// often each of its ways was taken. In a run's file they are followed by its address, and by three
// words for each indirect call: its runs, the target of most of them if there is one, and its lead.

size_t countersIn(llvm::Function &F);

llvm::SmallVector<llvm::CallBase *> indirectCallsIn(llvm::Function &F);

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
void adviseSites(llvm::Function &F, const SourceAdvice &Given, bool TakesWidths);

/// Tests for each indirect call's usual target, and calls that directly, if the module has it.
void promoteCalls(llvm::Function &F, const SourceAdvice &Given);

/// Asks the code generator to start every loop on a multiple of `Bytes`.
void alignLoops(llvm::Function &F, int Bytes);

// program.cc: LLVM's own optimiser as clang runs it, with advice to its passes.

/// Puts what it found in `Reply`, and the advice that is the back end's in `R`.
void optimizeProgram(llvm::Module &Source, llvm::TargetMachine &Machine, Request &R,
                     llvm::json::Object &Reply);

/// Makes a trap of each function that the request's `only` leaves out, so that it costs no time.
void keepOnly(llvm::Module &Source, const Request &R);

} // namespace rlens
