#include "operations.h"

#include "llvm/IR/DebugInfo.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Linker/Linker.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace llvm;

namespace rlens {

Pipeline::Pipeline(TargetMachine &Machine, PipelineTuningOptions Tuning,
                   PassInstrumentationCallbacks *Hooks)
    : Builder(&Machine, Tuning, std::nullopt, Hooks) {
  Builder.registerLoopAnalyses(LoopAnalyses);
  Builder.registerFunctionAnalyses(FunctionAnalyses);
  Builder.registerCGSCCAnalyses(CallGraphAnalyses);
  Builder.registerModuleAnalyses(ModuleAnalyses);
  Builder.crossRegisterProxies(LoopAnalyses, FunctionAnalyses, CallGraphAnalyses, ModuleAnalyses);
}

void Pipeline::run(StringRef Text, Module &Source) {
  ModulePassManager Passes;
  cantFail(Builder.parsePassPipeline(Passes, Text));
  Passes.run(Source, ModuleAnalyses);
  ModuleAnalyses.clear();
}

static void prepare(Function &F, bool Exported) {
  F.setDLLStorageClass(GlobalValue::DefaultStorageClass);
  if (!Exported)
    F.setLinkage(GlobalValue::InternalLinkage);
  // TVM's alias classes are named after addresses, which vary, and add nothing to `noalias`.
  for (Instruction &I : instructions(F))
    I.setMetadata(LLVMContext::MD_tbaa, nullptr);
  // A register tile stays a function of its own, so that outer loops add nothing to its pressure.
  if (!F.hasFnAttribute(Attribute::AlwaysInline))
    F.addFnAttr(Attribute::NoInline);
  // The frame pointer lets LLVM realign the stack. Without it vector spills are unaligned, and a
  // kernel's speed depends on its caller's stack address.
  F.addFnAttr("frame-pointer", "all");
  // On Intel's CPUs LLVM would otherwise split 512-bit vectors in two.
  F.addFnAttr("min-legal-vector-width", "512");
}

/// Instruction selection would gather a loop's neighbouring loads, and hold them all at once.
static void pinLoads(Function &F) {
  for (Instruction &I : instructions(F))
    if (auto *Load = dyn_cast<LoadInst>(&I); Load && Load->getType()->isVectorTy())
      if (is_contained(successors(I.getParent()), I.getParent()))
        Load->setVolatile(true);
}

static void addLinked(Module &Whole, Request R, const TargetMachine &Machine) {
  for (const std::string &Encoded : R.Linked) {
    R.IR = decoded(Encoded);
    if (Linker::linkModules(Whole, parseModule(R, Machine, Whole.getContext())))
      fail("the modules cannot be linked");
  }
}

json::Object optimize(const Request &R) {
  // Names and debug information would only cost time. The process ends with the request, so
  // nothing need be freed either.
  LLVMContext &Context = *new LLVMContext;
  Context.setDiscardValueNames(R.IR.compare(0, 2, "BC") == 0);
  setOption("disable-auto-upgrade-debug-info", "true");
  std::unique_ptr<TargetMachine> Machine = createMachine(R);
  Module *Source = parseModule(R, *Machine, Context, /*Verify=*/false).release();
  Context.setDiscardValueNames(false); // text cannot be read otherwise
  StripDebugInfo(*Source);
  addLinked(*Source, R, *Machine);
  // TVM adds a start-up hook for its runtime, which kernels do not use.
  if (GlobalVariable *Hooks = Source->getNamedGlobal("llvm.global_ctors"))
    Hooks->eraseFromParent();
  for (Function &F : *Source)
    if (!F.isDeclaration())
      prepare(F, is_contained(R.Exports, F.getName()));

  Context.setDiscardValueNames(true);
  // Sinking would scramble the order in which a template wrote a loop's instructions.
  setOption("instcombine-code-sinking", R.InOrder ? "false" : "true");
  // No unrolling and no vectoriser: the schedule has decided both, and so its register count.
  // Nothing may pass between functions, since a client keeps each for use beside others.
  Pipeline(*Machine).run(
      "always-inline,globaldce,function(sroa,early-cse,sccp,instcombine<no-verify-fixpoint>,"
      "simplifycfg,loop-mssa(loop-rotate,licm),loop(indvars,loop-deletion),early-cse<memssa>,"
      "instcombine<no-verify-fixpoint>,simplifycfg),globaldce",
      *Source);
  if (R.InOrder)
    for_each(*Source, pinLoads);
  return json::Object{{"ir", to_string(*Source)}};
}

json::Object link(const Request &R) {
  LLVMContext Context;
  std::unique_ptr<TargetMachine> Machine = createMachine(R);
  auto Whole = std::make_unique<Module>("ir", Context);
  addLinked(*Whole, R, *Machine);
  for (Function &F : *Whole)
    if (!F.isDeclaration() && !F.isWeakForLinker() && !is_contained(R.Exports, F.getName()))
      F.setLinkage(GlobalValue::InternalLinkage);
  return json::Object{{"ir", to_string(*Whole)}};
}

} // namespace rlens
