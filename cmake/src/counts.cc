#include "program.h"

#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/ProfDataUtils.h"
#include "llvm/IR/ProfileSummary.h"
#include "llvm/Transforms/Utils/BasicBlockUtils.h"
#include "llvm/Transforms/Utils/ModuleUtils.h"

#include <fcntl.h>
#include <sys/mman.h>

using namespace llvm;

namespace rlens {

/// How many ways `I` can go, or 0 if it makes no choice that is counted.
static unsigned waysOf(const Instruction &I) {
  if (const auto *Select = dyn_cast<SelectInst>(&I))
    return Select->getCondition()->getType()->isVectorTy() ? 0 : 2;
  bool Chooses = isa<CondBrInst, SwitchInst, IndirectBrInst>(I) && I.getNumSuccessors() > 1;
  return Chooses ? I.getNumSuccessors() : 0;
}

static SmallVector<Instruction *> choicesIn(Function &F) {
  return to_vector(make_pointer_range(
      make_filter_range(instructions(F), [](const Instruction &I) { return waysOf(I) > 0; })));
}

size_t countersIn(Function &F) {
  size_t Count = 1;
  for (const Instruction *Choice : choicesIn(F))
    Count += waysOf(*Choice);
  return Count;
}

SmallVector<CallBase *> indirectCallsIn(Function &F) {
  SmallVector<CallBase *> Calls;
  for (Instruction &I : instructions(F))
    if (auto *Call = dyn_cast<CallBase>(&I); Call && Call->isIndirectCall())
      Calls.push_back(Call);
  return Calls;
}

/// Boyer and Moore's vote for a majority.
static void vote(CallBase &Call, Value *Base, uint64_t First) {
  IRBuilder<> Code(&Call);
  Type *Word = Code.getInt64Ty();
  Value *Slots[3], *Old[3], *One = Code.getInt64(1);
  for (int Each = 0; Each < 3; ++Each)
    Old[Each] =
        Code.CreateLoad(Word, Slots[Each] = Code.CreateConstGEP1_64(Word, Base, First + Each));
  Value *Target = Code.CreatePtrToInt(Call.getCalledOperand(), Word);
  Value *Leader = Code.CreateSelect(Code.CreateIsNull(Old[2]), Target, Old[1]);
  Value *Vote = Code.CreateSelect(Code.CreateICmpEQ(Leader, Target), One, Code.getInt64(-1));
  Code.CreateStore(Code.CreateAdd(Old[0], One), Slots[0]);
  Code.CreateStore(Leader, Slots[1]);
  Code.CreateStore(Code.CreateAdd(Old[2], Vote), Slots[2]);
}

static void instrumentFunction(Function &F, GlobalVariable &Counters, uint64_t &Next) {
  SmallVector<Instruction *> Choices = choicesIn(F);
  IRBuilder<> Code(&*F.getEntryBlock().getFirstNonPHIOrDbgOrAlloca());
  Value *Base = Code.CreateLoad(Code.getPtrTy(), &Counters);
  auto Count = [&](Value *Index) {
    Value *Counter = Code.CreateGEP(Code.getInt64Ty(), Base, Index);
    Code.CreateStore(Code.CreateAdd(Code.CreateLoad(Code.getInt64Ty(), Counter), Code.getInt64(1)),
                     Counter);
  };
  Code.CreateStore(&F, Code.CreateConstGEP1_64(Code.getInt64Ty(), Base, Next + countersIn(F)));
  Count(Code.getInt64(Next++));
  for (Instruction *Choice : Choices) {
    if (isa<CondBrInst, SelectInst>(Choice)) {
      Code.SetInsertPoint(Choice);
      Value *Taken = Code.CreateFreeze(Choice->getOperand(0));
      Count(Code.CreateSub(Code.getInt64(Next + 1), Code.CreateZExt(Taken, Code.getInt64Ty())));
      Next += 2;
      continue;
    }
    for (unsigned Way = 0; Way < waysOf(*Choice); ++Way) {
      // A computed goto's edge cannot be split, so its target's count stands for it.
      BasicBlock *Edge = isa<SwitchInst>(Choice) ? SplitCriticalEdge(Choice, Way) : nullptr;
      Code.SetInsertPoint((Edge ? Edge : Choice->getSuccessor(Way))->getFirstInsertionPt());
      Count(Code.getInt64(Next++));
    }
  }
  ++Next;
  for (CallBase *Call : indirectCallsIn(F))
    vote(*Call, Base, std::exchange(Next, Next + 3));
}

/// Until this constructor has run, and where there is no file, counts go to the module's own array.
static void mapCounters(Module &Source, GlobalVariable &Counters, uint64_t First, uint64_t End) {
  IRBuilder<> Code(Source.getContext());
  Function *Start = Function::Create(FunctionType::get(Code.getVoidTy(), false),
                                     GlobalValue::InternalLinkage, "rlens.map", Source);
  Code.SetInsertPoint(BasicBlock::Create(Source.getContext(), "", Start));
  auto Call = [&](Type *Result, StringRef Name, ArrayRef<Value *> Arguments) {
    auto Types = map_to_vector(Arguments, [](Value *Argument) { return Argument->getType(); });
    return Code.CreateCall(
        Source.getOrInsertFunction(Name, FunctionType::get(Result, Types, false)), Arguments);
  };
  Type *Pointer = Code.getPtrTy(), *Int = Code.getInt32Ty();
  Value *Errno = Call(Pointer, "__errno_location", {}), *Before = Code.CreateLoad(Int, Errno);
  Value *Path = Call(Pointer, "getenv", {Code.CreateGlobalString("RLENS_COUNTS")});
  Value *File = Call(Int, "open", {Path, Code.getInt32(O_RDWR)});
  Value *Mapped = Call(Pointer, "mmap",
                       {Constant::getNullValue(Pointer), Code.getInt64(8 * End),
                        Code.getInt32(PROT_READ | PROT_WRITE), Code.getInt32(MAP_SHARED), File,
                        Code.getInt64(0)});
  Call(Int, "close", {File});
  Value *Failed =
      Code.CreateICmpEQ(Code.CreatePtrToInt(Mapped, Code.getInt64Ty()), Code.getInt64(-1));
  Value *Own = Code.CreateConstGEP1_64(Code.getInt64Ty(), Mapped, First);
  Code.CreateStore(Code.CreateSelect(Failed, Counters.getInitializer(), Own), &Counters);
  Code.CreateStore(Before, Errno);
  Code.CreateRetVoid();
  appendToGlobalCtors(Source, Start, 0);
}

void instrument(Module &Source, ArrayRef<Function *> Functions, uint64_t First) {
  uint64_t Total = 0;
  for (Function *F : Functions)
    Total += countersIn(*F) + 1 + 3 * indirectCallsIn(*F).size();
  auto Variable = [&](Constant *Initial, StringRef Name) {
    return new GlobalVariable(Source, Initial->getType(), false, GlobalValue::PrivateLinkage,
                              Initial, Name);
  };
  Type *Array = ArrayType::get(Type::getInt64Ty(Source.getContext()), Total);
  auto *Counters = Variable(Variable(Constant::getNullValue(Array), "rlens.spare"), "rlens.counts");
  uint64_t Next = 0;
  for (Function *F : Functions)
    instrumentFunction(*F, *Counters, Next);
  mapCounters(Source, *Counters, First, First + Total);
}

void setWeights(Function &F, ArrayRef<uint64_t> Counts) {
  F.setEntryCount(Counts.consume_front());
  for (Instruction *Choice : choicesIn(F)) {
    ArrayRef<uint64_t> Own = Counts.take_front(waysOf(*Choice));
    Counts = Counts.drop_front(Own.size());
    if (any_of(Own, [](uint64_t Count) { return Count > 0; }))
      setFittedBranchWeights(*Choice, Own, /*IsExpected=*/false);
  }
}

void setHotCount(Module &Source, uint64_t Hot) {
  // LLVM reads the counts at which 99% and 99.9999% of all that ran are reached.
  SummaryEntryVector Cutoffs{{990000, Hot, 1}, {999999, Hot / 1000, 1}};
  ProfileSummary Summary(ProfileSummary::PSK_Instr, Cutoffs, Hot, Hot, Hot, Hot, 1, 1);
  Source.setProfileSummary(Summary.getMD(Source.getContext()), ProfileSummary::PSK_Instr);
}

} // namespace rlens
