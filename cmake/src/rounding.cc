#include "program.h"

#include "llvm/Analysis/LoopInfo.h"
#include "llvm/CodeGen/TargetLowering.h"
#include "llvm/CodeGen/TargetSubtargetInfo.h"
#include "llvm/IR/Dominators.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/Support/Regex.h"

using namespace llvm;

namespace rlens {

static bool isLoose(const Instruction &I) {
  const auto *Operation = dyn_cast<FPMathOperator>(&I);
  return Operation && Operation->getFastMathFlags().any();
}

bool asksToReorder(Module &Source) {
  for (Function &F : Source) {
    if (none_of(instructions(F), [](Instruction &I) { return I.hasMetadata("llvm.loop"); }))
      continue;
    DominatorTree Dominators(F);
    LoopInfo Info(Dominators);
    for (Loop *L : Info.getLoopsInPreorder())
      if ((getBooleanLoopAttribute(L, "llvm.loop.vectorize.enable") ||
           getIntLoopAttribute(L, "llvm.loop.vectorize.width", 1) > 1) &&
          any_of(L->blocks(), [](BasicBlock *Block) {
            return any_of(*Block, [](Instruction &I) { return isa<FPMathOperator>(I); });
          }))
        return true;
  }
  return false;
}

static void pinProduct(CallBase &Call, const TargetLowering &Lowering) {
  Value *A = Call.getArgOperand(0), *B = Call.getArgOperand(1), *C = Call.getArgOperand(2);
  if (isa<Constant>(A) && isa<Constant>(B)) // it is folded at once, whatever the advice
    return;
  IRBuilder<> Code(&Call);
  const Function &F = *Call.getFunction();
  Type *Element = Call.getType()->getScalarType();
  bool Fuses = F.getParent()->getTargetTriple().isX86()
                   ? F.getFnAttribute("target-features").getValueAsString().contains("+fma") &&
                         (Element->isFloatTy() || Element->isDoubleTy())
                   : Lowering.isFMAFasterThanFMulAndFAdd(F, Element);
  Call.replaceAllUsesWith(Fuses ? Code.CreateFMA(A, B, C)
                                : Code.CreateFAdd(Code.CreateFMul(A, B), C));
  Call.eraseFromParent();
}

void pinRounding(Module &Source, const TargetMachine &Machine) {
  Regex Inexact("^(llvm\\.)?(a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p)?|pow|cbrt|erf)"
                "([fl]?|\\..*)$");
  for (Function &Callee : Source) {
    bool IsProduct = Callee.getIntrinsicID() == Intrinsic::fmuladd;
    if (!IsProduct && !(Callee.isDeclaration() && Inexact.match(Callee.getName())))
      continue;
    for (User *Use : make_early_inc_range(Callee.users())) {
      auto *Call = dyn_cast<CallBase>(Use);
      if (!Call || isLoose(*Call))
        continue;
      if (IsProduct)
        pinProduct(*Call, *Machine.getSubtargetImpl(*Call->getFunction())->getTargetLowering());
      else if (none_of(Call->args(), IsaPred<Constant>))
        Call->addFnAttr(Attribute::NoBuiltin);
    }
  }
}

} // namespace rlens
