// Register pressure along a function.
#pragma once

#include "machine.h"

#include "llvm/CodeGen/LiveIntervals.h"
#include "llvm/CodeGen/RegisterClassInfo.h"

#include <map>

namespace rlens {

/// How many of a set of ranges are live at each point where that number changes.
class Pressure {
public:
  Pressure(llvm::ArrayRef<const llvm::LiveInterval *> Ranges, const llvm::MachineFunction &MF,
           const llvm::LiveIntervals &Intervals, const llvm::RegisterClassInfo &Classes,
           const Loops &Nest);

  int limit() const { return Limit; }
  int peak() const;
  int hotPeak() const;
  /// The peak while `Range`, one of the set, is live: anywhere, or in the busy loops.
  int peakIn(const llvm::LiveInterval &Range, bool BusyOnly) const;
  /// How many others are live somewhere between the first and last point of `Range`.
  int overlapping(const llvm::LiveInterval &Range) const;
  void remove(const llvm::LiveInterval &Range);

private:
  struct Step {
    llvm::SlotIndex Start;
    int Live;
    bool Hot, Busy;
  };
  llvm::MutableArrayRef<Step> stepsIn(const llvm::LiveRange::Segment &Segment) const;

  mutable std::vector<Step> Steps;
  std::vector<llvm::SlotIndex> Firsts, Lasts;
  int Limit = 0;
};

/// A function's live ranges, by the name that `NameOf` gives their register class.
std::map<llvm::StringRef, std::vector<const llvm::LiveInterval *>>
groupRanges(const llvm::MachineFunction &MF, const llvm::LiveIntervals &Intervals,
            llvm::function_ref<llvm::StringRef(const llvm::TargetRegisterClass &)> NameOf);

} // namespace rlens
