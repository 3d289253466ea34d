#include "passes.h"
#include "pressure.h"

#include "llvm/ADT/DenseSet.h"
#include "llvm/CodeGen/MachineRegisterInfo.h"
#include "llvm/CodeGen/RegAllocPriorityAdvisor.h"
#include "llvm/CodeGen/VirtRegMap.h"

#include <algorithm>

using namespace llvm;

namespace rlens {
namespace {

// Hints touch only what greedy treats as advice: queue order, spill weights and preferred
// registers. It checks interference itself, so no hint can make the code wrong.
class HintAdvisor final : public RegAllocPriorityAdvisor {
public:
  HintAdvisor(const MachineFunction &MF, const RAGreedy &RA, SlotIndexes &Slots, const Request &R,
              json::Object &Report)
      : RegAllocPriorityAdvisor(MF, RA, &Slots), Stock(MF, RA, &Slots), R(R), Report(Report) {
    for (const RangeHint &Hint : R.adviceFor(MF.getName()).RegAlloc)
      Hints[Register::index2VirtReg(Hint.Range)] = &Hint;
  }

  unsigned getPriority(const LiveInterval &Range) const override {
    // Spill weights do not exist yet when the advisor is made, so report on the first question.
    if (!Report.get("pressure"))
      report();

    // The pieces of a split range follow their parent's hint.
    Register Parent = VRM->getOriginal(Range.reg());
    const RangeHint *Hint = Hints.lookup(Parent);
    if (json::Value *Count = Queued.lookup(Parent))
      *Count = *Count->getAsInteger() + 1;
    // An evicted range is queued again with its weight already scaled.
    if (Hint && Applied.insert(Range.reg()).second)
      apply(*Hint, LIS->getInterval(Range.reg()));
    unsigned Priority = static_cast<const RegAllocPriorityAdvisor &>(Stock).getPriority(Range);
    return Hint ? shift(Priority, Hint->Priority) : Priority;
  }

private:
  void report() const {
    MachineFunction &MF = VRM->getMachineFunction();
    bool IsAsked = R.asks(RegAllocPass) && (R.RangesOf.empty() || R.RangesOf == MF.getName());
    reportRanges(MF, *LIS, RegClassInfo, IsAsked, Report);
    if (json::Object *Question = Report.getObject(RegAllocPass))
      for (json::Value &Range : *Question->getArray("ranges")) {
        json::Object &Fields = *Range.getAsObject();
        Queued[Register::index2VirtReg(*Fields.getInteger("id"))] = Fields.get("queued");
      }
  }

  void apply(const RangeHint &Hint, LiveInterval &Range) const {
    // An infinite weight means unspillable, which can make greedy run out of registers.
    if (Range.isSpillable())
      Range.setWeight(std::min(Range.weight() * Hint.WeightScale, 1e30));
    if (Hint.Prefer.empty())
      return;
    for (MCPhysReg Reg : RegClassInfo.getOrder(MRI->getRegClass(Range.reg())))
      if (StringRef(Hint.Prefer).equals_insensitive(TRI->getName(Reg)))
        return MRI->setSimpleHint(Range.reg(), Reg);
    // A split piece may have a narrower class than its parent; that is no mistake of the caller.
    if (VRM->getOriginal(Range.reg()) == Range.reg())
      fail("live range " + Twine(Hint.Range) + " cannot be held in " + Hint.Prefer);
  }

  /// Stock priorities hold a range's size in bits 0-23 and its tier (class, globalness, having a
  /// preference) in bits 24-30. Bit 31 is clear for ranges deferred to splitting, which stay last.
  static unsigned shift(unsigned Priority, int Tiers) {
    if (!(Priority >> 31))
      return Priority;
    unsigned Tier = std::clamp(int(Priority >> 24 & 127) + Tiers, 0, 127);
    return (Priority & ~(127u << 24)) | Tier << 24;
  }

  DefaultPriorityAdvisor Stock;
  const Request &R;
  json::Object &Report;
  DenseMap<Register, const RangeHint *> Hints;
  mutable DenseSet<Register> Applied;
  mutable DenseMap<Register, json::Value *> Queued;
};

struct HintProvider final : RegAllocPriorityAdvisorProvider {
  HintProvider(const Request &R, Reports &Out)
      : RegAllocPriorityAdvisorProvider(AdvisorMode::Default), R(R), Out(Out) {}

  std::unique_ptr<RegAllocPriorityAdvisor> getAdvisor(const MachineFunction &MF, const RAGreedy &RA,
                                                      SlotIndexes &Slots) override {
    return std::make_unique<HintAdvisor>(MF, RA, Slots, R, Out[MF.getName().str()]);
  }

  const Request &R;
  Reports &Out;
};

struct AdvisorPass final : RegAllocPriorityAdvisorAnalysisLegacy {
  AdvisorPass(const Request &R, Reports &Out)
      : RegAllocPriorityAdvisorAnalysisLegacy(AdvisorMode::Default) {
    Provider = std::make_unique<HintProvider>(R, Out);
  }
};

} // namespace

Pass *createAdvisorPass(const Request &R, Reports &Out) { return new AdvisorPass(R, Out); }

} // namespace rlens
