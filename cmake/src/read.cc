#include "operations.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Demangle/Demangle.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace llvm;

namespace rlens {

template <typename T> static std::string printed(const T &Value) {
  std::string Text = to_string(Value);
  return json::isUTF8(Text) ? Text : json::fixUTF8(Text);
}

static json::Object describeFunction(const Function &F) {
  json::Array Parameters;
  for (const Argument &A : F.args())
    Parameters.push_back(A.hasPointeeInMemoryValueAttr() ? "struct" : printed(*A.getType()));
  if (F.isVarArg())
    Parameters.push_back("...");
  SetVector<StringRef> Calls;
  for (const Instruction &I : instructions(F))
    for (const Value *Operand : I.operand_values())
      if (isa<Function>(Operand))
        Calls.insert(Operand->getName());
  return json::Object{{"calls", json::Array(map_range(Calls, printed<StringRef>))},
                      {"symbol", printed(F.getName())},
                      {"name", printed(demangle(F.getName()))},
                      {"callable", F.getCallingConv() == CallingConv::C && !F.hasLocalLinkage()},
                      {"parameters", std::move(Parameters)},
                      {"result", printed(*F.getReturnType())}};
}

json::Object readModule(Request R) {
  R.IR = decoded(R.IR);
  LLVMContext Context;
  std::unique_ptr<Module> Source = parseModule(R, *createMachine(R), Context);
  json::Array Functions;
  for (const Function &F : *Source)
    if (!F.isDeclarationForLinker())
      Functions.push_back(describeFunction(F));
  return json::Object{{"ir", printed(*Source)}, {"functions", std::move(Functions)}};
}

} // namespace rlens
