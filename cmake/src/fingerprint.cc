#include "program.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/Constants.h"
#include "llvm/IR/Instructions.h"
#include "llvm/Support/MD5.h"

using namespace llvm;

namespace rlens {

static bool isLiteral(const Value *V) {
  const auto *Global = dyn_cast<GlobalVariable>(V);
  return Global && Global->hasPrivateLinkage();
}

static void printShape(raw_ostream &Out, const Type *T) {
  Out << ' ' << T->getTypeID() << ':' << T->getPrimitiveSizeInBits().getKnownMinValue();
}

std::string fingerprint(const Function &F) {
  DenseMap<const Value *, unsigned> Numbers;
  auto Number = [&](const Value &V) { Numbers.try_emplace(&V, Numbers.size()); };
  for_each(F.args(), Number);
  for (const BasicBlock &Block : F) {
    Number(Block);
    for_each(Block, Number);
  }

  std::string Text;
  raw_string_ostream Out(Text);
  for (const BasicBlock &Block : F)
    for (const Instruction &I : Block) {
      Out << '\n' << I.getOpcodeName();
      printShape(Out, I.getType());
      if (const auto *Comparison = dyn_cast<CmpInst>(&I))
        Out << ' ' << Comparison->getPredicate();
      // A number that goes to a call with a string may be __LINE__, as in assert().
      bool MayHoldLine = isa<CallBase>(I) && any_of(I.operand_values(), isLiteral);
      for (const Value *Operand : I.operand_values()) {
        printShape(Out, Operand->getType());
        if (auto Found = Numbers.find(Operand); Found != Numbers.end())
          Out << '%' << Found->second;
        else if (isa<GlobalValue>(Operand) && !isLiteral(Operand))
          Out << '@' << Operand->getName().split('.').first;
        else if (const auto *Integer = dyn_cast<ConstantInt>(Operand); Integer && !MayHoldLine)
          Out << '=' << Integer->getValue();
        else if (const auto *Real = dyn_cast<ConstantFP>(Operand))
          Out << '=' << Real->getValueAPF().bitcastToAPInt();
      }
    }
  return toHex(MD5::hash(arrayRefFromStringRef(Text)), /*LowerCase=*/true).substr(0, 12);
}

} // namespace rlens
