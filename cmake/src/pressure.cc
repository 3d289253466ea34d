#include "pressure.h"

#include "llvm/CodeGen/MachineRegisterInfo.h"

using namespace llvm;

namespace rlens {

Pressure::Pressure(ArrayRef<const LiveInterval *> Ranges, const MachineFunction &MF,
                   const LiveIntervals &Intervals, const RegisterClassInfo &Classes,
                   const Loops &Nest) {
  std::map<SlotIndex, int> Changes;
  for (const MachineBasicBlock &Block : MF) // so that no step spans two blocks
    Changes[Intervals.getMBBStartIdx(&Block)];
  for (const LiveInterval *Range : Ranges) {
    const TargetRegisterClass *Class = MF.getRegInfo().getRegClass(Range->reg());
    Limit = std::max<int>(Limit, Classes.getNumAllocatableRegs(Class));
    Firsts.push_back(Range->beginIndex());
    Lasts.push_back(Range->endIndex());
    for (const LiveRange::Segment &Segment : *Range) {
      ++Changes[Segment.start];
      --Changes[Segment.end];
    }
  }
  sort(Firsts);
  sort(Lasts);
  int Live = 0;
  for (auto [Point, Change] : Changes) {
    Live += Change;
    const MachineBasicBlock *Block = Live ? Intervals.getMBBFromIndex(Point) : nullptr;
    Steps.push_back({Point, Live, Block && Nest.isHot(Block), Block && Nest.isBusy(Block)});
  }
}

MutableArrayRef<Pressure::Step> Pressure::stepsIn(const LiveRange::Segment &Segment) const {
  auto From = [&](SlotIndex Point) {
    return partition_point(Steps, [&](const Step &S) { return S.Start < Point; }) - Steps.begin();
  };
  return {Steps.data() + From(Segment.start), Steps.data() + From(Segment.end)};
}

int Pressure::peak(bool HotOnly) const {
  int Most = 0;
  for (const Step &S : Steps)
    if (S.Hot || !HotOnly)
      Most = std::max(Most, S.Live);
  return Most;
}

int Pressure::peakIn(const LiveInterval &Range, bool BusyOnly) const {
  int Most = 0;
  for (const LiveRange::Segment &Segment : Range)
    for (const Step &S : stepsIn(Segment))
      if (S.Busy || !BusyOnly)
        Most = std::max(Most, S.Live);
  return Most;
}

int Pressure::overlapping(const LiveInterval &Range) const {
  int Started = lower_bound(Firsts, Range.endIndex()) - Firsts.begin();
  int Ended = upper_bound(Lasts, Range.beginIndex()) - Lasts.begin();
  return Started - Ended - 1;
}

void Pressure::remove(const LiveInterval &Range) {
  for (const LiveRange::Segment &Segment : Range)
    for (Step &S : stepsIn(Segment))
      --S.Live;
}

std::map<StringRef, std::vector<const LiveInterval *>>
groupRanges(const MachineFunction &MF, const LiveIntervals &Intervals, decltype(bankOf) *NameOf) {
  const MachineRegisterInfo &Registers = MF.getRegInfo();
  DenseMap<const TargetRegisterClass *, StringRef> Names;
  std::map<StringRef, std::vector<const LiveInterval *>> Groups;
  for (unsigned Index = 0; Index < Registers.getNumVirtRegs(); ++Index) {
    Register Reg = Register::index2VirtReg(Index);
    if (Registers.reg_nodbg_empty(Reg) || !Intervals.hasInterval(Reg) ||
        Intervals.getInterval(Reg).empty())
      continue;
    StringRef &Name = Names[Registers.getRegClass(Reg)];
    if (Name.empty())
      Name = NameOf(MF, *Registers.getRegClass(Reg));
    Groups[Name].push_back(&Intervals.getInterval(Reg));
  }
  return Groups;
}

} // namespace rlens
