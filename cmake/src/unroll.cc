#include "operations.h"
#include "passes.h"

#include "llvm/Analysis/LoopInfo.h"
#include "llvm/IR/Constants.h"
#include "llvm/IR/Dominators.h"
#include "llvm/Transforms/Scalar/LoopUnrollPass.h"

using namespace llvm;

namespace rlens {

static void setUnrollCount(Loop &L, int Count) {
  LLVMContext &Context = L.getHeader()->getContext();
  Metadata *Option[] = {MDString::get(Context, "llvm.loop.unroll.count"),
                        ConstantAsMetadata::get(ConstantInt::get(Context, APInt(32, Count)))};
  L.setLoopID(makePostTransformationMetadata(Context, L.getLoopID(), {"llvm.loop.unroll."},
                                             {MDNode::get(Context, Option)}));
}

void adviseUnroller(Module &Source, TargetMachine &Machine, const Request &R, Reports &Out) {
  for (Function &F : Source) {
    ArrayRef<UnrollHint> Hints = R.adviceFor(F.getName()).Unroll;
    if (F.isDeclaration() || (Hints.empty() && !R.asks(UnrollPass)))
      continue;
    DominatorTree Dominators(F);
    LoopInfo Info(Dominators);
    auto Innermost = Info.getLoopsInPreorder();
    erase_if(Innermost, [](const Loop *L) { return !L->isInnermost(); });

    json::Array Described;
    for (auto [Number, L] : enumerate(Innermost)) {
      size_t Size = 0;
      for (const BasicBlock *Block : L->blocks())
        Size += Block->size();
      Described.push_back(
          json::Object{{"id", Number}, {"depth", L->getLoopDepth()}, {"instructions", Size}});
    }
    if (R.asks(UnrollPass))
      Out[F.getName().str()][UnrollPass] = json::Object{{"loops", std::move(Described)}};

    for (const UnrollHint &Hint : Hints) {
      if (unsigned(Hint.Loop) >= Innermost.size())
        fail("function " + F.getName() + " has no innermost loop " + Twine(Hint.Loop));
      setUnrollCount(*Innermost[Hint.Loop], Hint.Count);
    }
    if (Hints.empty())
      continue;
    Pipeline Tools(Machine);
    LoopUnrollPass(LoopUnrollOptions(3, /*OnlyWhenForced=*/true)).run(F, Tools.FunctionAnalyses);
  }
}

} // namespace rlens
