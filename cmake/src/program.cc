#include "program.h"
#include "operations.h"
#include "passes.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Analysis/LazyCallGraph.h"
#include "llvm/Analysis/LoopInfo.h"
#include "llvm/Demangle/Demangle.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Passes/StandardInstrumentations.h"

#include <set>

using namespace llvm;

namespace rlens {
namespace {

/// The optimiser names its copies of a function after it, with a suffix.
StringRef sourceName(const Function &F) { return F.getName().split('.').first; }

/// The linker may choose this file's copy of a shared definition, whichever one ran.
bool isLeftOut(const Function &F, const Request &R) {
  return R.Only && !F.isDeclarationForLinker() && !F.hasFnAttribute(Attribute::Naked) &&
         !(R.Optimize && F.isWeakForLinker()) && !is_contained(*R.Only, F.getName()) &&
         !is_contained(*R.Only, nameOf(F)) && !is_contained(*R.Only, sourceName(F));
}

class Optimizer {
public:
  Optimizer(TargetMachine &Machine, Request &R, json::Object &Reply)
      : Machine(Machine), R(R), Reply(Reply) {}

  /// After the first clean-up and before any inlining, a function is as its source alone makes it.
  void meet(Module &Source) {
    pinRounding(Source, Machine);
    SmallVector<Function *> Counted;
    json::Array Sources, Stale;
    for (Function &F : Source) {
      if (F.isDeclaration() || F.hasFnAttribute(Attribute::Naked) || !json::isUTF8(F.getName()))
        continue;
      Counted.push_back(&F);
      std::string Hash = fingerprint(F);
      size_t Counters = countersIn(F);
      json::Object Report{{"name", nameOf(F).str()},
                          {"hash", Hash},
                          {"counters", Counters},
                          {"indirect", indirectCallsIn(F).size()},
                          {"file", fileOf(F)}};
      auto Named = [&](const SourceAdvice &A) {
        return A.Name == nameOf(F) && (fileOf(F).empty() || A.File == fileOf(F));
      };
      auto Found = find_if(R.Sources, [&](const SourceAdvice &A) {
        return Named(A) && A.Hash == Hash && (A.Counts.empty() || A.Counts.size() == Counters);
      });
      if (Found != R.Sources.end())
        Advised[F.getName()] = &*Found;
      else if (any_of(R.Sources, Named))
        Stale.push_back(nameOf(F).str());
      if (const SourceAdvice *Given = Advised.lookup(F.getName()); Given && !Given->Counts.empty())
        setWeights(F, Given->Counts);
      if (R.asks(SourcesName) && F.getEntryCount()) {
        Report["heat"] = heatOf(F);
        Report["demangled"] = json::fixUTF8(demangle(nameOf(F)));
        describeSites(F, Report);
      }
      Sources.push_back(std::move(Report));
    }
    Reply["sources"] = std::move(Sources);
    Reply["stale"] = std::move(Stale);
    // A width would let LLVM reorder a sum, and the option that forbids it holds for pragmas too.
    bool TakesWidths = !asksToReorder(Source);
    setOption("hints-allow-reordering", TakesWidths ? "false" : "true");
    for (Function *F : Counted)
      if (const SourceAdvice *Given = Advised.lookup(F->getName()))
        advise(*F, *Given, TakesWidths);
    if (R.CountFrom)
      instrument(Source, Counted, *R.CountFrom);
    for (Function *F : Counted)
      if (F->hasAvailableExternallyLinkage() && F->hasFnAttribute(LargeAttribute) &&
          !F->hasFnAttribute(Attribute::AlwaysInline) &&
          F->getEntryCount().value_or(0) <= R.HotCount / 10)
        F->deleteBody();
    findIdle(Source);
    Stopped = R.Quick;
  }

  bool shouldRun(StringRef Pass, Any Unit) {
    if (const auto *const *Cycle = any_cast<const LazyCallGraph::SCC *>(&Unit))
      return !Stopped && any_of(**Cycle, [&](LazyCallGraph::Node &Member) {
        return !Idle.contains(Member.getFunction().getName());
      });
    const Function *F = Current = nullptr;
    if (const auto *const *Whole = any_cast<const Function *>(&Unit))
      F = Current = *Whole;
    else if (const auto *const *L = any_cast<const Loop *>(&Unit))
      F = Current = (*L)->getHeader()->getParent();
    if (Stopped || !F)
      return !Stopped;
    const SourceAdvice *Given = Advised.lookup(F->getName());
    return !Idle.contains(F->getName()) && (!Given || none_of(Given->Skip, [&](StringRef Name) {
      return Pass.contains(SkippablePasses.at(Name.str()));
    }));
  }

  /// Notes which of the passes that may be skipped did anything, so that no trial skips the others.
  void ran(StringRef Pass, const PreservedAnalyses &Preserved) {
    if (Current && !Preserved.areAllPreserved())
      for (const auto &[Name, Part] : SkippablePasses)
        if (Pass.contains(Part) && json::isUTF8(Current->getName()))
          Changed[nameOf(*Current).str()].insert(Name);
    Current = nullptr;
  }

  /// Hands the back end its share of the advice for each function that was not inlined away.
  void finish(Module &Source) {
    json::Array Emitted;
    for (Function &F : Source) {
      const SourceAdvice *Given = Advised.lookup(F.getName());
      if (!Given || F.isDeclarationForLinker())
        continue;
      std::string Hash = fingerprint(F) + "-" + Machine.getTargetCPU().str();
      Emitted.push_back(json::Object{{"name", Given->Name},
                                     {"file", Given->File},
                                     {"symbol", F.getName().str()},
                                     {"hash", Hash},
                                     {"heat", heatOf(F)}});
      // On a line of its own, its speed does not depend on the size of what is linked before it.
      if (!F.hasSection())
        F.setAlignment(std::max(Align(64), F.getAlign().valueOrOne()));
      if (Given->AlignLoops)
        alignLoops(F, Given->AlignLoops);
      Advice Own = Given->BackEnd;
      if (!Own.RegAlloc.empty() && Given->Optimized != Hash) {
        Own.RegAlloc.clear();
        Reply.getArray("stale")->push_back(Given->Name);
      }
      if (!Own.RegAlloc.empty() || !Own.Switches.empty())
        R.Functions[F.getName().str()] = std::move(Own);
    }
    Reply["emitted"] = std::move(Emitted);
    json::Object ByFunction;
    for (const auto &[Name, Passes] : Changed)
      ByFunction[Name] = json::Array(Passes);
    Reply["changed_by"] = std::move(ByFunction);
  }

private:
  void advise(Function &F, const SourceAdvice &Given, bool TakesWidths) {
    adviseSites(F, Given, TakesWidths);
    promoteCalls(F, Given);
    if (Given.VectorBits && !F.hasFnAttribute("prefer-vector-width"))
      F.addFnAttr("prefer-vector-width", utostr(Given.VectorBits));
  }

  /// What will be a trap needs no optimising, unless a function that is kept may inline it.
  void findIdle(Module &Source) {
    SetVector<const Function *> Needed;
    for (const Function &F : Source)
      if (!isLeftOut(F, R))
        Needed.insert(&F);
    for (size_t Next = 0; R.Only && Next < Needed.size(); ++Next)
      for (const Instruction &I : instructions(*Needed[Next]))
        if (const auto *Call = dyn_cast<CallBase>(&I); Call && Call->getCalledFunction())
          Needed.insert(Call->getCalledFunction());
    for (const Function &F : Source)
      if (!Needed.contains(&F))
        Idle.insert(F.getName());
  }

  TargetMachine &Machine;
  Request &R;
  json::Object &Reply;
  StringMap<const SourceAdvice *> Advised;
  StringSet<> Idle;
  const Function *Current = nullptr;
  std::map<std::string, std::set<std::string>> Changed;
  bool Stopped = false;
};

struct MeetPass : RequiredPassInfoMixin<MeetPass> {
  explicit MeetPass(Optimizer &Owner) : Owner(Owner) {}

  PreservedAnalyses run(Module &Source, ModuleAnalysisManager &) {
    Owner.meet(Source);
    return PreservedAnalyses::none();
  }

  Optimizer &Owner;
};

} // namespace

void optimizeProgram(Module &Source, TargetMachine &Machine, Request &R, json::Object &Reply) {
  Optimizer Advisor(Machine, R, Reply);
  PipelineTuningOptions Tuning;
  Tuning.LoopUnrolling = Tuning.LoopInterleaving = R.Flags.Unroll;
  Tuning.LoopVectorization = R.Flags.Vectorize;
  Tuning.SLPVectorization = R.Flags.SLP;
  PassInstrumentationCallbacks Hooks;
  Pipeline Tools(Machine, Tuning, &Hooks);
  OptNoneInstrumentation OptNone(/*DebugLogging=*/false);
  OptNone.registerCallbacks(Hooks);
  if (R.Advisor) {
    Hooks.registerShouldRunOptionalPassCallback(
        [&](StringRef Pass, Any Unit) { return Advisor.shouldRun(Pass, Unit); });
    Hooks.registerAfterPassCallback(
        [&](StringRef Pass, Any, const PreservedAnalyses &Kept) { Advisor.ran(Pass, Kept); });
    Hooks.registerAfterPassInvalidatedCallback(
        [&](StringRef Pass, const PreservedAnalyses &Kept) { Advisor.ran(Pass, Kept); });
    Tools.Builder.registerPipelineEarlySimplificationEPCallback(
        [&](ModulePassManager &Passes, auto, auto) { Passes.addPass(MeetPass(Advisor)); });
  }
  if (R.HotCount)
    setHotCount(Source, R.HotCount);
  Tools.Builder.buildPerModuleDefaultPipeline(OptimizationLevel(R.Flags.Level))
      .run(Source, Tools.ModuleAnalyses);
  Advisor.finish(Source);
}

void keepOnly(Module &Source, const Request &R) {
  for (Function &F : Source) {
    if (!isLeftOut(F, R))
      continue;
    F.dropAllReferences();
    IRBuilder<> Code(BasicBlock::Create(F.getContext(), "", &F));
    Code.CreateIntrinsic(Intrinsic::trap, {});
    Code.CreateUnreachable();
  }
}

} // namespace rlens
