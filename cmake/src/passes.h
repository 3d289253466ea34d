// Our passes among the code generator's, in the order in which they run.
#pragma once

#include "protocol.h"

#include "llvm/CodeGen/MachineFunctionPass.h"
#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

namespace rlens {

/// A pass that reads the request, and adds to a function's report. It keeps every analysis valid.
template <typename Self> struct ReportingPass : llvm::MachineFunctionPass {
  static inline char ID = 0;

  ReportingPass(const Request &R, Reports &Out) : MachineFunctionPass(ID), R(R), Out(Out) {}

  void getAnalysisUsage(llvm::AnalysisUsage &Usage) const override {
    Usage.setPreservesAll();
    MachineFunctionPass::getAnalysisUsage(Usage);
  }

  const Request &R;
  Reports &Out;
};

// unroll.cc: advice for the loop unroller, and the smallest example of a pass with a question.

/// Reports each function's innermost loops if asked, and unrolls those that the request names.
void adviseUnroller(llvm::Module &Source, llvm::TargetMachine &Machine, const Request &R,
                    Reports &Out);

// switches.cc: LLVM's options, set anew for each function.

void setOption(llvm::StringRef Name, llvm::StringRef Value);

/// The code generator takes one function at a time from instruction selection to printing, so
/// options that this pass sets just before selection hold for that function alone. A dialogue
/// takes place here too.
llvm::Pass *createSwitchPass(Request &R, llvm::LLVMContext &Context);

void setFileOptions(const Request &R);

// dialogue.cc: lets a client try advice out, and decide on each function, within one compile.

/// Asks the client about `F` until it settles, and puts its advice in `R`. To try advice it
/// returns in a forked copy instead, which costs none of the work that has been done so far.
void consult(llvm::Function &F, Request &R);

/// In such a copy, sends the report on the tried function and ends. Otherwise it does nothing.
void endTryOut(const llvm::Function &F, llvm::json::Object &Report);

// evict.cc: sends the ranges that hints give up to the stack, before the allocator sees them.

/// Greedy answers a low weight by splitting a range, which fills a tight loop with copies. This
/// pass loads it again at each use, or has LLVM's own spiller spill it whole. It also checks that
/// hints name ranges that exist.
llvm::Pass *createEvictPass(const Request &R, Reports &Out);

// advisor.cc: the priority advisor through which hints reach LLVM's greedy allocator.

/// Add this pass before the code generator's own, and greedy takes it for its default advisor.
llvm::Pass *createAdvisorPass(const Request &R, Reports &Out);

// census.cc: counts spills, reloads and copies in the finished machine code.
llvm::Pass *createCensusPass(const Request &R, Reports &Out);

// listing.cc: the registers and spill slots that each instruction of the hot loop uses.

/// Runs just before the assembly printer, and gives each instruction that it lists a label.
llvm::Pass *createListingPass(const Request &R, Reports &Out);

} // namespace rlens
