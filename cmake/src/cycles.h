// What LLVM's scheduling model expects a block to cost. It is a model, never a measurement.
#pragma once

#include "llvm/CodeGen/MachineBasicBlock.h"
#include "llvm/CodeGen/TargetSchedule.h"

namespace rlens {

/// Cycles for one turn of a block that runs again and again.
struct Cycles {
  double Throughput; ///< on the busiest execution port, or to issue every instruction
  double Work;       ///< on the busiest port, were there no copies, spills and reloads
  double Latency;    ///< along the longest chain from turn to turn, through spill slots too
  double Simulated;  ///< under both limits, on a core that looks only so far ahead
};

Cycles modelCycles(const llvm::MachineBasicBlock &Block, const llvm::TargetSchedModel &Model);

} // namespace rlens
