// Counts spills, reloads and copies in the finished machine code.
#pragma once

#include "protocol.h"

#include "llvm/Pass.h"

namespace rlens {

llvm::Pass *createCensusPass(const Request &R, Reports &Out);

} // namespace rlens
