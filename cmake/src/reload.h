// Frees the register of a value that is still in the memory that it was loaded from.
#pragma once

#include "llvm/Analysis/AliasAnalysis.h"
#include "llvm/CodeGen/LiveIntervals.h"

namespace rlens {

/// Repeats the load that defines `Value` at each use, folded into the use where the target can.
/// LLVM's spiller would copy it to the stack first, unless the memory is constant. Returns false,
/// with nothing changed, unless all uses follow in the load's block and would read the same bytes.
/// A use in `Shared` takes the copy that was loaded for the use before it.
bool reloadAtUses(llvm::Register Value, llvm::MachineFunction &MF, llvm::LiveIntervals &Intervals,
                  llvm::AAResults &Aliases, llvm::ArrayRef<llvm::SlotIndex> Shared = {});

/// Whether `reloadAtUses` would do so.
bool canReload(llvm::Register Value, llvm::MachineFunction &MF, llvm::AAResults &Aliases);

} // namespace rlens
