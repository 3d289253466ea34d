// Spilling by next use: where a block is too full, the value needed last waits in memory.
#pragma once

#include "machine.h"

#include "llvm/Analysis/AliasAnalysis.h"
#include "llvm/CodeGen/LiveIntervals.h"

namespace rlens {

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
