#include "pressure.h"

#include "llvm/CodeGen/MachineFrameInfo.h"
#include "llvm/CodeGen/MachineRegisterInfo.h"
#include "llvm/CodeGen/TargetInstrInfo.h"

using namespace llvm;

namespace rlens {

/// The registers of the address, if `Load` does nothing but fill its first operand from there.
static std::optional<SmallVector<Register>> addressOf(const MachineInstr &Load) {
  bool SawStore = false;
  const MachineOperand &Result = Load.getOperand(0);
  if (!Load.mayLoad() || !Load.isSafeToMove(SawStore) || Load.isBundled() || Load.isInlineAsm() ||
      !Result.isReg() || !Result.isDef() || Result.getSubReg() || Result.isTied())
    return std::nullopt;
  const MachineRegisterInfo &Registers = Load.getMF()->getRegInfo();
  SmallVector<Register> Address;
  for (const MachineOperand &Operand : drop_begin(Load.operands())) {
    // After its last reload, a spill slot may be given to another value.
    if (Operand.isFI() && Load.getMF()->getFrameInfo().isSpillSlotObjectIndex(Operand.getIndex()))
      return std::nullopt;
    if (!Operand.isReg() || !Operand.getReg())
      continue;
    Register Reg = Operand.getReg();
    // Keeping an operand of the result's own class alive would free nothing.
    if (Operand.isDef() || !Reg.isVirtual() || Operand.isUndef() ||
        Registers.getRegClass(Reg) == Registers.getRegClass(Result.getReg()))
      return std::nullopt;
    if (!is_contained(Address, Reg))
      Address.push_back(Reg);
  }
  return Address;
}

/// Each instruction that reads the result of `Load`, or none if any of them cannot load it again.
static SmallVector<MachineInstr *> usesInReach(MachineInstr &Load, ArrayRef<Register> Address,
                                               AAResults &Aliases) {
  Register Value = Load.getOperand(0).getReg();
  const MachineRegisterInfo &Registers = Load.getMF()->getRegInfo();
  SmallPtrSet<const MachineInstr *, 8> Left(
      from_range, make_pointer_range(Registers.use_nodbg_instructions(Value)));
  SmallVector<MachineInstr *> Uses;
  for (MachineInstr &Next :
       make_range(std::next(Load.getIterator()), Load.getParent()->instr_end())) {
    if (Next.isDebugInstr())
      continue;
    if (Next.isCall() || Next.isInlineAsm() || Next.isBundled() || Next.isTerminator() ||
        Next.hasUnmodeledSideEffects() || Next.hasOrderedMemoryRef())
      break;
    if (Left.erase(&Next))
      Uses.push_back(&Next);
    if (Left.empty())
      return Uses;
    if ((Next.mayStore() && Next.mayAlias(&Aliases, Load, true)) ||
        any_of(Address, [&](Register Reg) { return Next.modifiesRegister(Reg, nullptr); }))
      break;
  }
  return {};
}

bool canReload(Register Value, MachineFunction &MF, AAResults &Aliases) {
  MachineRegisterInfo &Registers = MF.getRegInfo();
  MachineInstr *Load = Registers.hasOneDef(Value) ? Registers.getVRegDef(Value) : nullptr;
  std::optional<SmallVector<Register>> Address = Load ? addressOf(*Load) : std::nullopt;
  return Address && !usesInReach(*Load, *Address, Aliases).empty();
}

bool reloadAtUses(Register Value, MachineFunction &MF, LiveIntervals &Intervals, AAResults &Aliases,
                  ArrayRef<SlotIndex> Shared) {
  if (!canReload(Value, MF, Aliases))
    return false;
  MachineRegisterInfo &Registers = MF.getRegInfo();
  MachineInstr *Load = Registers.getVRegDef(Value);
  SmallVector<Register> Changed = *addressOf(*Load);
  SmallVector<MachineInstr *> Uses = usesInReach(*Load, Changed, Aliases);
  const TargetInstrInfo &Info = *MF.getSubtarget().getInstrInfo();
  auto Shares = [&](size_t N) {
    return N > 0 && N < Uses.size() &&
           is_contained(Shared, Intervals.getInstructionIndex(*Uses[N]));
  };
  Register Fresh;
  for (auto [N, Use] : enumerate(Uses)) {
    SmallVector<unsigned> Operands;
    Use->readsWritesVirtualRegister(Value, &Operands);
    MachineInstr *Copy = nullptr;
    bool MayFold = Load->canFoldAsLoad() && !Use->mayLoadOrStore() && !Shares(N) && !Shares(N + 1);
    if (MachineInstr *Folded =
            MayFold ? Info.foldMemoryOperand(*Use, Operands, *Load, Copy, &Intervals) : nullptr) {
      Intervals.ReplaceMachineInstrInMaps(*Use, *Folded);
      if (Copy) { // a form with three operands has become one with two
        Intervals.InsertMachineInstrInMaps(*Copy);
        Changed.append({Copy->getOperand(0).getReg(), Copy->getOperand(1).getReg()});
      }
      Use->eraseFromParent();
      continue;
    }
    if (!Shares(N)) {
      Fresh = Changed.emplace_back(Registers.cloneVirtualRegister(Value));
      MachineInstr &Again = Info.duplicate(*Use->getParent(), Use->getIterator(), *Load);
      Again.getOperand(0).setReg(Fresh);
      Intervals.InsertMachineInstrInMaps(Again);
    }
    for (MachineOperand &Operand : Use->all_uses())
      if (Operand.getReg() == Value)
        Operand.setReg(Fresh);
  }
  Registers.markUsesInDebugValueAsUndef(Value);
  Intervals.RemoveMachineInstrFromMaps(*Load);
  Load->eraseFromParent();
  Intervals.removeInterval(Value);
  for (Register Reg : Changed) {
    Registers.clearKillFlags(Reg);
    if (Intervals.hasInterval(Reg))
      Intervals.removeInterval(Reg);
    Intervals.createAndComputeVirtRegInterval(Reg);
  }
  return true;
}

} // namespace rlens
