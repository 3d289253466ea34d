// Cuts a whole program's module into a part for each source file, which can be compiled alone.
//
// The linker has merged the module, and made local whatever nothing else can see. A part holds its
// own functions, and copies of those that it may inline. A local that another part needs becomes a
// hidden symbol with a suffix.
#include "operations.h"
#include "program.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/xxhash.h"
#include "llvm/Transforms/Utils/Cloning.h"
#include "llvm/Transforms/Utils/ModuleUtils.h"

using namespace llvm;

namespace rlens {
namespace {

// In instructions as the front end wrote them, of a function with the helpers that only it needs.
constexpr size_t MostImported = 3000, MostImportedUnlessHot = 300;
constexpr size_t MostTargets = 32; // of one type of indirect call, for them to be imported

using Globals = SetVector<GlobalValue *>;

/// What a global's code or initialiser names.
Globals namedBy(GlobalValue &Owner) {
  SetVector<User *> Users;
  Users.insert(&Owner);
  if (auto *F = dyn_cast<Function>(&Owner))
    Users.insert_range(make_pointer_range(instructions(*F)));
  Globals Found;
  for (size_t Next = 0; Next < Users.size(); ++Next)
    for (Value *Operand : Users[Next]->operand_values())
      if (auto *Global = dyn_cast_if_present<GlobalValue>(Operand))
        Found.insert(Global);
      else if (auto *Label = dyn_cast_if_present<BlockAddress>(Operand))
        Found.insert(Label->getFunction());
      else if (isa_and_present<ConstantExpr, ConstantAggregate, DSOLocalEquivalent>(Operand))
        Users.insert(cast<User>(Operand));
  return Found;
}

bool hasLabels(const Value *V) {
  const auto *F = dyn_cast<Function>(V);
  return F && any_of(*F, [](const BasicBlock &Block) { return Block.hasAddressTaken(); });
}

class Splitter {
public:
  Splitter(Module &Whole, Pipeline &Tools) : Whole(Whole), Tools(Tools) {
    for (GlobalValue &Global : Whole.global_values())
      if (!Global.isDeclaration())
        Names[&Global] = namedBy(Global);
    findHomes();
    for (auto &[Part, Held] : Parts)
      import(Held);
  }

  /// `Suffix` keeps the shared locals apart from those of any other link.
  json::Array parts(const std::string &Suffix) {
    for (auto &[Part, Held] : Parts)
      for (GlobalValue *Owner : Held)
        for (GlobalValue *Global : concat<GlobalValue *const>(ArrayRef(Owner), Names[Owner]))
          if (Global->hasLocalLinkage() && Home.lookup(Global) != Part && !isCopied(Global, Held))
            Shared.insert(Global);
    for (GlobalValue *Global : Shared) {
      Global->setName(Global->getName() + Suffix);
      Global->setLinkage(GlobalValue::ExternalLinkage);
      Global->setVisibility(GlobalValue::HiddenVisibility);
    }
    json::Array Found;
    for (auto &[Part, Held] : Parts)
      Found.push_back(extract(Part, Held));
    return Found;
  }

private:
  /// Assembly may name a local in its text, and LLVM copies an ifunc into every part.
  bool isIndivisible() const {
    SmallVector<GlobalValue *> Used;
    collectUsedGlobalVariables(Whole, Used, false);
    collectUsedGlobalVariables(Whole, Used, true);
    return !Whole.ifunc_empty() ||
           any_of(Used, [](GlobalValue *Global) { return Global->hasLocalLinkage(); }) ||
           any_of(Whole.getModuleInlineAsm(), [](const Module::GlobalAsmFragment &Text) {
             return any_of(llvm::split(Text.Asm, '\n'), [](StringRef Line) {
               return !Line.trim().empty() && !Line.trim().starts_with(".lto_discard");
             });
           });
  }

  /// What is no file's function goes with the first that needs it, or else in the part "".
  void findHomes() {
    bool IsOne = isIndivisible();
    for (Function &F : Whole)
      if (StringRef Unit = F.getFnAttribute(UnitAttribute).getValueAsString();
          !F.isDeclaration() && !Unit.empty() && !Home.contains(&F))
        settle(F, IsOne && !Parts.empty() ? Parts.front().first : Unit);
    for (GlobalValue &Global : Whole.global_values())
      settle(Global, IsOne && !Parts.empty() ? Parts.front().first : "");
  }

  void settle(GlobalValue &First, StringRef Part) {
    for (SmallVector<GlobalValue *> Pending{&First}; !Pending.empty();) {
      GlobalValue *Global = Pending.pop_back_val();
      if (Global->isDeclaration() || !Home.try_emplace(Global, Part).second)
        continue;
      Parts[Part].insert(Global);
      // An alias is where its target is, a group stays whole, and labels stay with their table.
      for (GlobalValue *Named : Names[Global])
        if (isa<GlobalAlias>(Global) || (isa<GlobalVariable>(Named) && isFree(Named)))
          Pending.push_back(Named);
      for (User *Use : Global->users())
        if (isa<GlobalAlias>(Use))
          Pending.push_back(cast<GlobalValue>(Use));
      if (Global->hasComdat())
        append_range(Pending, Global->getComdat()->getUsers());
    }
  }

  /// The order of a section's variables may matter, so those stay together.
  static bool isFree(GlobalValue *Variable) { return !Variable->hasSection(); }

  bool canCopy(Function &F) const {
    return !F.isDeclarationForLinker() && !F.isInterposable() && !F.hasSection() &&
           !hasLabels(&F) && !F.hasFnAttribute(Attribute::Naked);
  }

  /// Only its own file calls it. A copy leaves it local there, where it may be inlined away.
  bool isHelper(GlobalValue *Global) {
    auto *F = dyn_cast<Function>(Global);
    auto [Known, IsNew] = Helpers.try_emplace(Global, false);
    if (IsNew)
      Known->second = F && F->hasLocalLinkage() && canCopy(*F) && !F->hasAddressTaken() &&
                      all_of(F->users(), [&](User *Use) {
                        auto *Call = dyn_cast<Instruction>(Use);
                        return Call && Home.lookup(Call->getFunction()) == Home.lookup(F);
                      });
    return Known->second;
  }

  bool isCopied(GlobalValue *Global, const Globals &Held) {
    return Held.contains(Global) && isHelper(Global);
  }

  /// A function with its helpers, and their size.
  std::pair<Globals, size_t> withHelpers(Function &F) {
    Globals All;
    All.insert(&F);
    size_t Size = 0;
    for (size_t Next = 0; Next < All.size() && Size <= MostImported; ++Next) {
      Size += cast<Function>(All[Next])->getInstructionCount();
      All.insert_range(make_filter_range(Names[All[Next]], [&](auto *G) { return isHelper(G); }));
    }
    return {std::move(All), Size};
  }

  /// Each step further from the part's own functions halves the size that is worth a copy.
  void import(Globals &Held) {
    DenseMap<GlobalValue *, size_t> Limits;
    auto Consider = [&](Function *F, size_t Limit) {
      if (!F || Held.contains(F) || !canCopy(*F) || F->hasFnAttribute(Attribute::NoInline))
        return;
      auto [All, Size] = withHelpers(*F);
      if (Size > MostImportedUnlessHot)
        F->addFnAttr(LargeAttribute);
      for (GlobalValue *Each : Size <= Limit ? All.getArrayRef() : ArrayRef<GlobalValue *>())
        if (Held.insert(Each))
          Limits[Each] = Limit / 2;
    };
    for (size_t Next = 0; Next < Held.size(); ++Next) {
      auto *Caller = dyn_cast<Function>(Held[Next]);
      if (!Caller)
        continue;
      size_t Limit = Limits.lookup_or(Caller, MostImported);
      for (Instruction &I : instructions(*Caller))
        if (auto *Call = dyn_cast<CallBase>(&I); Call && !Call->isIndirectCall())
          Consider(Call->getCalledFunction(), Limit);
        else if (Call)
          for (Function *Target : targetsOf(Call->getFunctionType()))
            Consider(Target, Limit);
      for (GlobalValue *Named : Names[Caller])
        if (auto *Table = dyn_cast<GlobalVariable>(Named))
          if (Table->isConstant() && Table->hasDefinitiveInitializer() &&
              none_of(Names[Table], hasLabels))
            Held.insert(Table);
    }
  }

  ArrayRef<Function *> targetsOf(FunctionType *Type) {
    auto [Found, IsNew] = Targets.try_emplace(Type);
    for (Function &F : make_range(IsNew ? Whole.begin() : Whole.end(), Whole.end()))
      if (F.getFunctionType() == Type && F.hasAddressTaken())
        Found->second.push_back(&F);
    return ArrayRef(Found->second).take_front(Found->second.size() > MostTargets ? 0 : MostTargets);
  }

  json::Object extract(StringRef Part, const Globals &Held) {
    ValueToValueMapTy Copies;
    std::unique_ptr<Module> Own = CloneModule(Whole, Copies, [&](const GlobalValue *Global) {
      return Held.contains(const_cast<GlobalValue *>(Global));
    });
    if (Part != Parts.front().first)
      Own->removeModuleInlineAsm();
    json::Array Functions;
    for (GlobalValue *Global : Held) {
      auto *Copy = cast<GlobalValue>(Copies[Global]);
      auto *F = dyn_cast<Function>(Copy);
      if (F)
        Functions.push_back(json::Array{fileOf(*F), json::fixUTF8(nameOf(*F))});
      if (Home.lookup(Global) != Part && !Copy->hasLocalLinkage()) {
        Copy->setLinkage(GlobalValue::AvailableExternallyLinkage);
        cast<GlobalObject>(Copy)->setComdat(nullptr);
        if (!F)
          cast<GlobalObject>(Copy)->eraseMetadata(LLVMContext::MD_dbg);
      }
      if (F && F->hasLocalLinkage() && !Own->getNamedValue(nameOf(*F)))
        F->setName(nameOf(*F));
    }
    for (GlobalValue &Global : make_early_inc_range(Own->global_values()))
      if (Global.isDeclaration() && (Global.removeDeadConstantUsers(), Global.use_empty()))
        Global.eraseFromParent();
    Tools.run("strip-dead-debug-info", *Own);
    return json::Object{
        {"unit", Part.str()}, {"functions", std::move(Functions)}, {"bitcode", asBitcode(*Own)}};
  }

  Module &Whole;
  Pipeline &Tools;
  std::map<GlobalValue *, Globals> Names;
  DenseMap<const GlobalValue *, StringRef> Home;
  MapVector<StringRef, Globals> Parts;
  DenseMap<GlobalValue *, bool> Helpers;
  std::map<FunctionType *, SmallVector<Function *>> Targets;
  Globals Shared;
};

/// The linker has chosen among the copies of a group already. Were a local one left in its group,
/// or a constructor tied to it, a second link or another part could lose it.
void ungroup(Module &Whole) {
  for (GlobalObject &Object : Whole.global_objects())
    if (Object.hasLocalLinkage())
      Object.setComdat(nullptr);
  auto Untied = [](Constant *Entry) -> Constant * {
    Constant *Key = Entry->getAggregateElement(2);
    return ConstantStruct::get(cast<StructType>(Entry->getType()), Entry->getAggregateElement(0u),
                               Entry->getAggregateElement(1),
                               Constant::getNullValue(Key->getType()));
  };
  transformGlobalCtors(Whole, Untied);
  transformGlobalDtors(Whole, Untied);
}

std::unique_ptr<MemoryBuffer> contentOf(const std::string &Path) {
  auto Content = MemoryBuffer::getFile(Path);
  if (!Content)
    fail("cannot read " + Path + ": " + Content.getError().message());
  return std::move(*Content);
}

} // namespace

json::Object splitModule(Request R) {
  if (R.Paths.empty())
    fail("split needs paths");
  json::Array Thin;
  for (const std::string &Path : drop_begin(R.Paths)) {
    Expected<BitcodeLTOInfo> Kind = getBitcodeLTOInfo(*contentOf(Path));
    if (!Kind)
      fail(Path + ": " + toString(Kind.takeError()));
    Thin.push_back(Kind->IsThinLTO);
  }
  R.IR = contentOf(R.Paths[0])->getBuffer();
  LLVMContext Context;
  std::unique_ptr<TargetMachine> Machine = createMachine(R);
  std::unique_ptr<Module> Whole = parseModule(R, *Machine, Context);
  for (Function &F : *Whole) {
    if (F.isIntrinsic() && F.getName().contains(".type."))
      fail("only the linker can lower " + F.getName());
    // The linker numbered the locals whose names clashed.
    auto [Stem, Number] = F.getName().rsplit('.');
    F.addFnAttr(NameAttribute, all_of(Number, isDigit) && !Stem.empty() ? Stem : F.getName());
  }
  ungroup(*Whole);
  Pipeline Tools(*Machine);
  Tools.run("globaldce", *Whole);
  std::string Suffix = ".lto." + utohexstr(xxh3_64bits(R.IR) >> 32);
  return json::Object{{"parts", Splitter(*Whole, Tools).parts(Suffix)}, {"thin", std::move(Thin)}};
}

} // namespace rlens
