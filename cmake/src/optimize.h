// LLVM's mid-level optimiser, set up for kernels whose loops are already scheduled.
#pragma once

#include "protocol.h"

#include "llvm/Passes/PassBuilder.h"
#include "llvm/Target/TargetMachine.h"

namespace rlens {

/// What LLVM's passes need in order to be built and run.
struct Pipeline {
  explicit Pipeline(llvm::TargetMachine &Machine, llvm::PipelineTuningOptions Tuning = {},
                    llvm::PassInstrumentationCallbacks *Hooks = nullptr);

  llvm::PassBuilder Builder;
  llvm::LoopAnalysisManager LoopAnalyses;
  llvm::FunctionAnalysisManager FunctionAnalyses;
  llvm::CGSCCAnalysisManager CallGraphAnalyses;
  llvm::ModuleAnalysisManager ModuleAnalyses;
};

llvm::json::Object optimize(const Request &R);

/// Unrolls only the loops whose metadata gives a count.
void unrollMarkedLoops(llvm::Function &F, llvm::TargetMachine &Machine);

} // namespace rlens
