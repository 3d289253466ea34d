#include "pressure.h"
#include "protocol.h"

#include "llvm/CodeGen/MachineRegisterInfo.h"
#include "llvm/CodeGen/TargetInstrInfo.h"
#include "llvm/Target/TargetMachine.h"

using namespace llvm;

namespace rlens {

static StringRef className(const MachineFunction &MF, const TargetRegisterClass &Class) {
  return MF.getSubtarget().getRegisterInfo()->getRegClassName(&Class);
}

static json::Object describeRange(const MachineFunction &MF, const LiveInterval &Range,
                                  const LiveIntervals &Intervals, const Loops &Nest, StringRef Bank,
                                  const Pressure &InBank) {
  const MachineRegisterInfo &Registers = MF.getRegInfo();
  int HotUses = 0, HotDefs = 0, Copies = 0;
  std::array<int, 4> Uses = {};
  auto Enters = [&](const MachineLoop *Loop) {
    return Loop && Intervals.isLiveInToMBB(Range, Loop->getHeader());
  };
  bool Carried = false;
  for (const MachineOperand &Operand : Registers.reg_nodbg_operands(Range.reg())) {
    const MachineInstr &Instruction = *Operand.getParent();
    bool Hot = Nest.isBusy(Instruction.getParent());
    Uses[std::min(3u, Nest.Info.getLoopDepth(Instruction.getParent()))] += Operand.isUse();
    HotUses += Hot && Operand.isUse();
    HotDefs += Hot && Operand.isDef();
    Carried |= Hot && Operand.isDef() && Enters(Nest.Info.getLoopFor(Instruction.getParent()));
    Copies += Instruction.isCopy();
  }
  const MachineInstr *Def = Registers.getUniqueVRegDef(Range.reg());
  return json::Object{
      {"id", Range.reg().virtRegIndex()},
      {"bank", Bank},
      {"register_class", className(MF, *Registers.getRegClass(Range.reg()))},
      {"size", Range.getSize() / SlotIndex::InstrDist},
      {"weight", Range.isSpillable() ? json::Value(Range.weight()) : json::Value(nullptr)},
      {"uses", json::Array(Uses)},
      {"hot_uses", HotUses},
      {"hot_defs", HotDefs},
      {"copies", Copies},
      {"through", any_of(Nest.Busy, Enters)},
      {"carried", Carried},
      {"remat", Def && MF.getSubtarget().getInstrInfo()->isReMaterializable(*Def)},
      {"loaded", Def && Def->mayLoad()},
      {"interference", InBank.overlapping(Range)},
      {"pressure", InBank.peakIn(Range, false)},
      {"hot_pressure", InBank.peakIn(Range, true)},
      {"queued", 0}};
}

void reportRanges(MachineFunction &MF, const LiveIntervals &Intervals,
                  const RegisterClassInfo &Classes, bool Asked, json::Object &Report) {
  const TargetRegisterInfo &Target = *MF.getSubtarget().getRegisterInfo();
  Loops Nest(MF);
  auto Summarize = [](const Pressure &P) {
    return json::Object{{"peak", P.peak()}, {"hot_peak", P.peak(true)}, {"limit", P.limit()}};
  };

  json::Object ByClass, ByBank, Members;
  for (const auto &[Name, Ranges] : groupRanges(MF, Intervals, className)) {
    ByClass[Name] = Summarize(Pressure(Ranges, MF, Intervals, Classes, Nest));
    json::Array Order;
    for (MCPhysReg Reg : Classes.getOrder(MF.getRegInfo().getRegClass(Ranges[0]->reg())))
      Order.push_back(StringRef(Target.getName(Reg)).lower());
    Members[Name] = std::move(Order);
  }

  json::Array Described;
  for (const auto &[Bank, Ranges] : groupRanges(MF, Intervals)) {
    Pressure InBank(Ranges, MF, Intervals, Classes, Nest);
    ByBank[Bank] = Summarize(InBank);
    for (const LiveInterval *Range : Asked ? ArrayRef(Ranges) : ArrayRef<const LiveInterval *>())
      Described.push_back(describeRange(MF, *Range, Intervals, Nest, Bank, InBank));
  }
  Report["arch"] = Triple::getArchTypeName(MF.getTarget().getTargetTriple().getArch());
  Report["pressure"] = std::move(ByBank);
  Report["class_pressure"] = std::move(ByClass);
  if (Asked)
    Report[RegAllocPass] =
        json::Object{{"ranges", std::move(Described)}, {"registers", std::move(Members)}};
}

} // namespace rlens
