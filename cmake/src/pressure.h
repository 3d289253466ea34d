// Live ranges before allocation: how many there are, and how to make them fewer.
#pragma once

#include "machine.h"

#include "llvm/Analysis/AliasAnalysis.h"
#include "llvm/CodeGen/LiveIntervals.h"
#include "llvm/CodeGen/RegisterClassInfo.h"
#include "llvm/Support/JSON.h"

#include <map>

namespace rlens {

// pressure.cc: register pressure along a function.

/// How many of a set of ranges are live at each point where that number changes.
class Pressure {
public:
  Pressure(llvm::ArrayRef<const llvm::LiveInterval *> Ranges, const llvm::MachineFunction &MF,
           const llvm::LiveIntervals &Intervals, const llvm::RegisterClassInfo &Classes,
           const Loops &Nest);

  int limit() const { return Limit; }
  int peak(bool HotOnly = false) const;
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

/// A function's live ranges, by the name that `NameOf` gives their class, or by register file.
std::map<llvm::StringRef, std::vector<const llvm::LiveInterval *>>
groupRanges(const llvm::MachineFunction &MF, const llvm::LiveIntervals &Intervals,
            decltype(bankOf) *NameOf = bankOf);

// ranges.cc: live ranges and register pressure, as the greedy allocator first meets them.

/// Adds the pressure to a function's report, and the allocator's question too if asked.
void reportRanges(llvm::MachineFunction &MF, const llvm::LiveIntervals &Intervals,
                  const llvm::RegisterClassInfo &Classes, bool Asked, llvm::json::Object &Report);

// reload.cc: frees the register of a value that is still in the memory that it was loaded from.

/// Repeats the load that defines `Value` at each use, folded into the use where the target can.
/// LLVM's spiller would copy it to the stack first, unless the memory is constant. Returns false,
/// with nothing changed, unless all uses follow in the load's block and would read the same bytes.
/// A use in `Shared` takes the copy that was loaded for the use before it.
bool reloadAtUses(llvm::Register Value, llvm::MachineFunction &MF, llvm::LiveIntervals &Intervals,
                  llvm::AAResults &Aliases, llvm::ArrayRef<llvm::SlotIndex> Shared = {});

/// Whether `reloadAtUses` would do so.
bool canReload(llvm::Register Value, llvm::MachineFunction &MF, llvm::AAResults &Aliases);

// next_use.cc: where a block is too full, the value that is needed last waits in memory.

enum class NextUse {
  Off,
  Tight, ///< fills every register
  Loose, ///< leaves one for greedy
  Clean, ///< like Tight, but more willing to load again than to store
};

/// Rewrites the busy blocks so that each register file fits, and returns the values that must then
/// go to the stack. It only adds copies and repeats loads, so the code is right wherever they go.
std::vector<llvm::Register> spillByNextUse(llvm::MachineFunction &MF,
                                           llvm::LiveIntervals &Intervals, const Loops &Nest,
                                           llvm::AAResults &Aliases, NextUse Mode);

} // namespace rlens
