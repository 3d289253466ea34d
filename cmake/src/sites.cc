#include "program.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Analysis/BlockFrequencyInfo.h"
#include "llvm/Analysis/BranchProbabilityInfo.h"
#include "llvm/Analysis/LoopInfo.h"
#include "llvm/IR/Dominators.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/MDBuilder.h"
#include "llvm/Transforms/Utils/CallPromotionUtils.h"
#include "llvm/Transforms/Utils/LoopUtils.h"

using namespace llvm;

namespace rlens {
namespace {

size_t workIn(const BasicBlock &Block) {
  return count_if(Block, [](const Instruction &I) {
    return !isa<PHINode, GetElementPtrInst, AllocaInst, LifetimeIntrinsic>(I);
  });
}

struct Nest {
  explicit Nest(Function &F)
      : Dominators(F), Info(Dominators), Probabilities(F, Info),
        Frequencies(F, Probabilities, Info) {}

  double runsOf(const BasicBlock *Block) const {
    return Frequencies.getBlockProfileCount(Block).value_or(0);
  }

  DominatorTree Dominators;
  LoopInfo Info;
  BranchProbabilityInfo Probabilities;
  BlockFrequencyInfo Frequencies;
};

/// Calls to functions of this module, in order.
SmallVector<CallBase *> callsIn(Function &F) {
  SmallVector<CallBase *> Calls;
  for (Instruction &I : instructions(F))
    if (auto *Call = dyn_cast<CallBase>(&I))
      if (Call->getCalledFunction() && !Call->getCalledFunction()->isDeclaration())
        Calls.push_back(Call);
  return Calls;
}

bool reaches(Function &From, const Function &To) {
  SetVector<Function *> Found;
  Found.insert(&From);
  for (size_t Next = 0; Next < Found.size(); ++Next)
    for (CallBase *Call : callsIn(*Found[Next]))
      if (Call->getCalledFunction() == &To)
        return true;
      else
        Found.insert(Call->getCalledFunction());
  return false;
}

/// Whether it is right both to inline the call and to keep it, and the source asks for neither.
bool isOpen(CallBase &Call) {
  Function &Callee = *Call.getCalledFunction(), &Caller = *Call.getCaller();
  return !Call.hasFnAttr(Attribute::AlwaysInline) && !Call.hasFnAttr(Attribute::NoInline) &&
         !Call.isMustTailCall() && !Callee.isInterposable() && !Callee.isPresplitCoroutine() &&
         (!Callee.hasAvailableExternallyLinkage() || Callee.hasFnAttribute(NameAttribute)) &&
         !Caller.hasOptNone() && AttributeFuncs::areInlineCompatible(Caller, Callee) &&
         Callee.getFnAttribute("target-features") == Caller.getFnAttribute("target-features") &&
         // Each of these would use more stack the longer the program runs.
         none_of(instructions(Callee),
                 [](Instruction &I) {
                   return isa<AllocaInst>(I) && !cast<AllocaInst>(I).isStaticAlloca();
                 }) &&
         !reaches(Callee, Caller) && !reaches(Callee, Callee);
}

/// A loop with a pragma is the user's to decide.
bool isOpen(const Loop &L) {
  return !L.getLoopID() || none_of(L.getLoopID()->operands(), [](const MDOperand &Operand) {
    const auto *Option = dyn_cast<MDTuple>(Operand);
    const auto *Name =
        Option && Option->getNumOperands() ? dyn_cast<MDString>(Option->getOperand(0)) : nullptr;
    return Name && Name->getString() != "llvm.loop.mustprogress";
  });
}

/// Each call's callee, and its number among the calls to that callee.
template <typename Visit> void eachCall(Function &F, Visit Do) {
  StringMap<int> Seen;
  for (CallBase *Call : callsIn(F)) {
    StringRef Callee = nameOf(*Call->getCalledFunction());
    Do(*Call, Callee, Seen[Callee]++);
  }
}

} // namespace

double heatOf(Function &F) {
  if (!F.getEntryCount())
    return 0;
  Nest Counted(F);
  double Heat = 0;
  for (const BasicBlock &Block : F)
    Heat += Counted.runsOf(&Block) * workIn(Block);
  return Heat;
}

void describeSites(Function &F, json::Object &Report) {
  Nest Counted(F);
  json::Array Calls, Loops;
  eachCall(F, [&](CallBase &Call, StringRef Callee, int Site) {
    if (isOpen(Call))
      Calls.push_back(json::Object{{"callee", Callee.str()},
                                   {"site", Site},
                                   {"runs", Counted.runsOf(Call.getParent())},
                                   {"size", Call.getCalledFunction()->getInstructionCount()}});
  });
  for (auto [Number, L] : enumerate(Counted.Info.getLoopsInPreorder())) {
    double Heat = 0, Entries = 0;
    size_t Size = 0;
    for (const BasicBlock *Block : L->blocks()) {
      Heat += Counted.runsOf(Block) * workIn(*Block);
      Size += workIn(*Block);
    }
    for (const BasicBlock *Before : predecessors(L->getHeader()))
      if (!L->contains(Before))
        Entries += Counted.Probabilities.getEdgeProbability(Before, L->getHeader())
                       .scale(Counted.runsOf(Before));
    if (isOpen(*L))
      Loops.push_back(
          json::Object{{"loop", Number},
                       {"heat", Heat},
                       {"size", Size},
                       {"trips", Counted.runsOf(L->getHeader()) / std::max(1.0, Entries)},
                       {"innermost", L->isInnermost()}});
  }
  Report["calls"] = std::move(Calls);
  Report["loops"] = std::move(Loops);
}

void adviseSites(Function &F, const SourceAdvice &Given, bool TakesWidths) {
  eachCall(F, [&](CallBase &Call, StringRef Callee, int Site) {
    for (const CallHint &Hint : Given.Calls)
      if (Hint.Callee == Callee && Hint.Site == Site && isOpen(Call))
        Call.addFnAttr(Hint.Inline ? Attribute::AlwaysInline : Attribute::NoInline);
  });
  Nest Found(F);
  auto InOrder = Found.Info.getLoopsInPreorder();
  for (const LoopHint &Hint : Given.Loops) {
    if (unsigned(Hint.Loop) >= InOrder.size() || !isOpen(*InOrder[Hint.Loop]))
      continue;
    std::pair<const char *, int> Options[] = {
        {"llvm.loop.unroll.count", Hint.Unroll},
        {"llvm.loop.vectorize.width", Hint.Width * TakesWidths},
        {"llvm.loop.interleave.count", Hint.Interleave}};
    for (auto [Name, Value] : Options)
      if (Value)
        addStringMetadataToLoop(InOrder[Hint.Loop], Name, Value);
  }
}

void promoteCalls(Function &F, const SourceAdvice &Given) {
  SmallVector<CallBase *> Calls = indirectCallsIn(F);
  for (const TargetHint &Hint : Given.Targets) {
    auto Target = find_if(*F.getParent(), [&](Function &Each) {
      return !Each.isDeclaration() && nameOf(Each) == Hint.Callee;
    });
    CallBase *Call = unsigned(Hint.Site) < Calls.size() ? Calls[Hint.Site] : nullptr;
    if (Call && Target != F.getParent()->end() &&
        Target->getFunctionType() == Call->getFunctionType() && isLegalToPromote(*Call, &*Target))
      promoteCallWithIfThenElse(
          *Call, &*Target,
          MDBuilder(F.getContext()).createBranchWeights(10 * Hint.Share, 1001 - 10 * Hint.Share));
  }
}

void alignLoops(Function &F, int Bytes) {
  Nest Found(F);
  for (Loop *L : Found.Info.getLoopsInPreorder())
    if (!findOptionMDForLoop(L, "llvm.loop.align"))
      addStringMetadataToLoop(L, "llvm.loop.align", Bytes);
}

} // namespace rlens
