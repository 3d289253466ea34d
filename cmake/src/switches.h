// LLVM's options, set anew for each function.
#pragma once

#include "protocol.h"

#include "llvm/Pass.h"

namespace rlens {

void setOption(llvm::StringRef Name, llvm::StringRef Value);

/// The code generator takes one function at a time from instruction selection to printing, so
/// options that this pass sets just before selection hold for that function alone. A dialogue
/// takes place here too.
llvm::Pass *createSwitchPass(Request &R, llvm::LLVMContext &Context);

void setFileOptions(const Request &R);

} // namespace rlens
