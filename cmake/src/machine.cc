#include "machine.h"

#include "llvm/CodeGen/TargetLowering.h"
#include "llvm/CodeGen/TargetRegisterInfo.h"
#include "llvm/CodeGen/TargetSubtargetInfo.h"

using namespace llvm;

namespace rlens {

// Of the busiest one's work, for another loop or block to count as busy.
constexpr double BusyShare = 0.125;
// So that the cost of advice follows the function's size, however many loops it has.
constexpr size_t MaxBusy = 8;

template <typename T> static SmallVector<T> busiest(SmallVector<std::pair<double, T>> Work) {
  stable_sort(Work, [](const auto &A, const auto &B) { return A.first > B.first; });
  SmallVector<T> Found;
  for (auto [Executed, Each] : ArrayRef(Work).take_front(MaxBusy))
    if (Executed >= BusyShare * Work[0].first)
      Found.push_back(Each);
  return Found;
}

Loops::Loops(MachineFunction &MF)
    : Dominators(MF), Info(Dominators), Frequencies(MF, Probabilities, Info) {
  SmallVector<std::pair<double, const MachineLoop *>> Work;
  for (const MachineLoop *Loop : Info.getLoopsInPreorder()) {
    double Executed = 0;
    for (const MachineBasicBlock *Block : Loop->blocks())
      Executed += Info.getLoopFor(Block) == Loop ? instructionsRun(*Block) : 0;
    Work.emplace_back(Executed, Loop);
  }
  Busy = busiest(Work);
  erase_if(Work, [](const auto &Each) { return !Each.second->isInnermost(); });
  if (Work.empty())
    return;
  if (!is_contained(Busy, Hot = busiest(Work)[0]))
    Busy.push_back(Hot);
}

double Loops::instructionsRun(const MachineBasicBlock &Block) const {
  return Frequencies.getBlockFreqRelativeToEntryBlock(&Block) *
         count_if(Block, [](const MachineInstr &I) { return !I.isMetaInstruction(); });
}

SmallVector<MachineBasicBlock *> Loops::busiestBlocks(MachineFunction &MF) const {
  SmallVector<std::pair<double, MachineBasicBlock *>> Work;
  for (MachineBasicBlock &Block : MF)
    if (isBusy(&Block))
      Work.emplace_back(instructionsRun(Block), &Block);
  return busiest(Work);
}

BitVector registersHolding(const MachineFunction &MF, MVT Type) {
  const TargetRegisterInfo *Target = MF.getSubtarget().getRegisterInfo();
  const TargetLowering *Lowering = MF.getSubtarget().getTargetLowering();
  BitVector Found(Target->getNumRegs());
  if (Lowering->isTypeLegal(Type))
    for (MCPhysReg Reg : *Lowering->getRegClassFor(Type))
      for (MCRegAliasIterator Alias(Reg, Target, true); Alias.isValid(); ++Alias)
        Found.set(*Alias);
  return Found;
}

bool isCounted(const MachineInstr &Instruction) {
  return !Instruction.isMetaInstruction() && !Instruction.getFlag(MachineInstr::FrameSetup) &&
         !Instruction.getFlag(MachineInstr::FrameDestroy);
}

bool spills(const MachineInstr &Instruction, const TargetInstrInfo *Info) {
  return Instruction.getSpillSize(Info) || Instruction.getFoldedSpillSize(Info);
}

bool reloads(const MachineInstr &Instruction, const TargetInstrInfo *Info) {
  return Instruction.getRestoreSize(Info) || Instruction.getFoldedRestoreSize(Info);
}

bool usesAny(const MachineInstr &Instruction, const BitVector &Registers) {
  return any_of(Instruction.explicit_operands(), [&](const MachineOperand &Operand) {
    return Operand.isReg() && Operand.getReg().isPhysical() && Registers[Operand.getReg()];
  });
}

StringRef bankOf(const MachineFunction &MF, const TargetRegisterClass &Class) {
  auto Holds = [&](MVT Type) { return registersHolding(MF, Type).test(*Class.begin()); };
  if (Holds(MVT::i64))
    return "general";
  return Holds(MVT::v4f32) ? "vector" : Holds(MVT::v16i1) ? "mask" : "other";
}

} // namespace rlens
