// What passes need to know about a machine function, before allocation and after it.
#pragma once

#include "llvm/CodeGen/MachineBasicBlock.h"
#include "llvm/CodeGen/MachineBlockFrequencyInfo.h"
#include "llvm/CodeGen/MachineBranchProbabilityInfo.h"
#include "llvm/CodeGen/MachineDominators.h"
#include "llvm/CodeGen/MachineFunction.h"
#include "llvm/CodeGen/MachineLoopInfo.h"
#include "llvm/CodeGen/TargetSchedule.h"

namespace rlens {

// machine.cc: loops, and kinds of instructions and registers.

struct Loops {
  explicit Loops(llvm::MachineFunction &MF);

  /// A function with no loops is taken for the body of its caller's.
  bool isHot(const llvm::MachineBasicBlock *Block) const { return !Hot || Hot->contains(Block); }
  /// In the hot loop, or in another that runs nearly as much.
  bool isBusy(const llvm::MachineBasicBlock *Block) const {
    return !Hot || llvm::is_contained(Busy, Info.getLoopFor(Block));
  }
  /// The few busy blocks that do most of the work, the busiest first.
  llvm::SmallVector<llvm::MachineBasicBlock *> busiestBlocks(llvm::MachineFunction &MF) const;
  double instructionsRun(const llvm::MachineBasicBlock &Block) const;

  llvm::MachineDominatorTree Dominators;
  llvm::MachineLoopInfo Info;
  llvm::MachineBranchProbabilityInfo Probabilities;
  llvm::MachineBlockFrequencyInfo Frequencies;
  /// The innermost loop expected to run the most instructions; null when there are no loops.
  const llvm::MachineLoop *Hot = nullptr;
  llvm::SmallVector<const llvm::MachineLoop *> Busy;
};

/// The registers that hold a type, and all that overlap them.
llvm::BitVector registersHolding(const llvm::MachineFunction &MF, llvm::MVT Type);

/// Whether it is code that the allocator has a say in. Saving the caller's registers is the calling
/// convention's doing.
bool isCounted(const llvm::MachineInstr &Instruction);
bool spills(const llvm::MachineInstr &Instruction, const llvm::TargetInstrInfo *Info);
bool reloads(const llvm::MachineInstr &Instruction, const llvm::TargetInstrInfo *Info);
bool usesAny(const llvm::MachineInstr &Instruction, const llvm::BitVector &Registers);

/// Names the register file that a class draws from: "general", "vector", "mask" or "other".
/// LLVM's classes overlap (xmm0 is part of zmm0), so only files have a meaningful pressure.
llvm::StringRef bankOf(const llvm::MachineFunction &MF, const llvm::TargetRegisterClass &Class);

// cycles.cc: what LLVM's scheduling model expects a block to cost, which is no measurement.

/// Cycles for one turn of a block that runs again and again.
struct Cycles {
  double Throughput; ///< on the busiest execution port, or to issue every instruction
  double Work;       ///< on the busiest port, were there no copies, spills and reloads
  double Latency;    ///< along the longest chain from turn to turn, through spill slots too
  double Simulated;  ///< under both limits, on a core that looks only so far ahead
};

Cycles modelCycles(const llvm::MachineBasicBlock &Block, const llvm::TargetSchedModel &Model);

} // namespace rlens
