#include "machine.h"
#include "passes.h"

#include "llvm/CodeGen/MachineFrameInfo.h"
#include "llvm/CodeGen/MachineRegisterInfo.h"
#include "llvm/CodeGen/PseudoSourceValue.h"
#include "llvm/CodeGen/TargetInstrInfo.h"
#include "llvm/CodeGen/TargetLowering.h"
#include "llvm/MC/MCContext.h"

#include <set>

using namespace llvm;

namespace rlens {
namespace {

using Names = std::set<std::string>;

/// Gives registers that overlap one name, that of the widest. Others, such as flags, have none.
class Places {
public:
  explicit Places(const MachineFunction &MF)
      : MF(MF), Target(*MF.getSubtarget().getRegisterInfo()) {
    addFile("general", {MVT::i64});
    addFile("vector", {MVT::v16f32, MVT::v8f32, MVT::v4f32});
  }

  void add(MCRegister Reg, Names &To) {
    for (auto [Widest, Bank] : Registers)
      if (Target.regsOverlap(Reg, Widest))
        note(StringRef(Target.getName(Widest)).lower(), Bank, To);
  }

  /// A slot belongs to the register file of the instruction that uses it.
  void add(const MachineMemOperand &Memory, bool IsVector, Names &Reads, Names &Writes) {
    const auto *Slot = dyn_cast_if_present<FixedStackPseudoSourceValue>(Memory.getPseudoValue());
    if (!Slot || !MF.getFrameInfo().isSpillSlotObjectIndex(Slot->getFrameIndex()))
      return;
    std::string Name = "slot " + std::to_string(Slot->getFrameIndex());
    if (Memory.isLoad())
      note(Name, IsVector ? "vector" : "general", Reads);
    if (Memory.isStore())
      note(Name, IsVector ? "vector" : "general", Writes);
  }

  json::Object Banks;

private:
  void addFile(StringRef Bank, ArrayRef<MVT> Types) {
    const TargetLowering &Lowering = *MF.getSubtarget().getTargetLowering();
    const auto *Type = find_if(Types, [&](MVT Type) { return Lowering.isTypeLegal(Type); });
    if (Type != Types.end())
      for (MCPhysReg Reg : *Lowering.getRegClassFor(*Type))
        if (!MF.getRegInfo().isReserved(Reg))
          Registers.emplace_back(Reg, Bank);
  }

  void note(const std::string &Name, StringRef Bank, Names &To) {
    To.insert(Name);
    Banks[Name] = Bank;
  }

  const MachineFunction &MF;
  const TargetRegisterInfo &Target;
  std::vector<std::pair<MCRegister, StringRef>> Registers;
};

struct ListingPass final : ReportingPass<ListingPass> {
  using ReportingPass::ReportingPass;

  bool runOnMachineFunction(MachineFunction &MF) override {
    const TargetInstrInfo *Info = MF.getSubtarget().getInstrInfo();
    BitVector VectorRegisters = registersHolding(MF, MVT::v4f32);
    Loops Nest(MF);
    Places Known(MF);
    Names LiveIn;
    json::Array Lines;
    for (MachineBasicBlock &Block : MF) {
      if (!Nest.isHot(&Block))
        continue;
      if (Lines.empty())
        for (const auto &Live : Block.liveins())
          Known.add(Live.PhysReg, LiveIn);
      for (MachineInstr &Instruction : Block) {
        if (!isCounted(Instruction))
          continue;
        Names Reads, Writes;
        for (const MachineOperand &Operand : Instruction.operands())
          if (Operand.isReg() && Operand.getReg() && (Operand.isDef() || !Operand.isUndef()))
            Known.add(Operand.getReg(), Operand.isDef() ? Writes : Reads);
        for (const MachineMemOperand *Memory : Instruction.memoperands())
          Known.add(*Memory, usesAny(Instruction, VectorRegisters), Reads, Writes);
        if (!Instruction.getPreInstrSymbol())
          Instruction.setPreInstrSymbol(MF, MF.getContext().createNamedTempSymbol("rlens_line"));
        Lines.push_back(json::Object{{"label", Instruction.getPreInstrSymbol()->getName().str()},
                                     {"spill", spills(Instruction, Info)},
                                     {"reload", reloads(Instruction, Info)},
                                     {"copy", Info->isCopyInstr(Instruction).has_value()},
                                     {"reads", json::Array(Reads)},
                                     {"writes", json::Array(Writes)}});
      }
    }
    Out[MF.getName().str()][ListingPassName] = json::Object{{"lines", std::move(Lines)},
                                                            {"live_in", json::Array(LiveIn)},
                                                            {"banks", std::move(Known.Banks)}};
    return false;
  }
};

} // namespace

Pass *createListingPass(const Request &R, Reports &Out) { return new ListingPass(R, Out); }

} // namespace rlens
