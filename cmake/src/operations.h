// A request's `op`s, and the set-up that they share.
#pragma once

#include "protocol.h"

#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Target/TargetMachine.h"

namespace rlens {

// codegen.cc: from LLVM IR to machine code.

void initializeBackends();

std::unique_ptr<llvm::TargetMachine> createMachine(const Request &R);

std::unique_ptr<llvm::Module> parseModule(const Request &R, const llvm::TargetMachine &Machine,
                                          llvm::LLVMContext &Context, bool Verify = true);

/// In base64.
std::string asBitcode(const llvm::Module &Source);

/// The CPUs and features of an architecture, and the features that the request's CPU has.
llvm::json::Object describe(const Request &R);

llvm::json::Object compile(Request R);

// optimize.cc: LLVM's mid-level optimiser, set up for kernels whose loops are already scheduled.

/// What LLVM's passes need in order to be built and run.
struct Pipeline {
  explicit Pipeline(llvm::TargetMachine &Machine, llvm::PipelineTuningOptions Tuning = {},
                    llvm::PassInstrumentationCallbacks *Hooks = nullptr);

  /// Runs the passes that `Text` lists, as `opt -passes` takes them.
  void run(llvm::StringRef Text, llvm::Module &Source);

  llvm::PassBuilder Builder;
  llvm::LoopAnalysisManager LoopAnalyses;
  llvm::FunctionAnalysisManager FunctionAnalyses;
  llvm::CGSCCAnalysisManager CallGraphAnalyses;
  llvm::ModuleAnalysisManager ModuleAnalyses;
};

llvm::json::Object optimize(const Request &R);

/// Joins optimised modules as they are. Where two names clash, the earlier one keeps its own.
llvm::json::Object link(const Request &R);

// split.cc: link-time optimisation, as a part for each source file.

llvm::json::Object splitModule(Request R);

// read.cc: gives the text of a user's module, and what it defines.

/// The request's `ir` is base64 here, so that it may be bitcode.
llvm::json::Object readModule(Request R);

} // namespace rlens
