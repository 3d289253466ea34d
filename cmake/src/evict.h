// Sends the ranges that hints give up to the stack, before the allocator sees them.
#pragma once

#include "protocol.h"

#include "llvm/Pass.h"

namespace rlens {

/// Greedy answers a low weight by splitting a range, which fills a tight loop with copies. This
/// pass loads it again at each use, or has LLVM's own spiller spill it whole. It also checks that
/// hints name ranges that exist.
llvm::Pass *createEvictPass(const Request &R, Reports &Out);

} // namespace rlens
