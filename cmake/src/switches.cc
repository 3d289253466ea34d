#include "passes.h"

#include "llvm/IR/Function.h"
#include "llvm/IR/OptBisect.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/Regex.h"

using namespace llvm;

namespace rlens {
namespace {

// LLVM reads this one only while it builds the pipeline, so the pass is skipped by a gate instead.
constexpr StringLiteral NoHoisting = "disable-machine-licm";

// None of these can change what the code computes.
constexpr StringRef AllowedSwitches[] = {"pre-RA-sched",
                                         "enable-misched",
                                         "misched",
                                         "order-moves",
                                         "misched-prera-direction",
                                         "misched-regpressure",
                                         NoHoisting,
                                         "sink-insts-to-avoid-spills",
                                         "greedy-reverse-local-assignment",
                                         "split-spill-mode",
                                         "next-use-spills",
                                         "tail-dup-placement",
                                         "enable-ext-tsp-block-placement",
                                         "x86-cmov-converter"};

// Nor can these, which hold for a whole file.
constexpr StringRef FileOptions[] = {"inline-threshold",
                                     "inlinehint-threshold",
                                     "unroll-threshold-aggressive",
                                     "slp-threshold",
                                     "force-precise-rotation-cost",
                                     "tail-dup-size",
                                     "tail-dup-placement-aggressive-threshold",
                                     "x86-pad-max-prefix-size"};

struct SwitchPass final : FunctionPass, OptPassGate {
  static inline char ID = 0;

  explicit SwitchPass(Request &R) : FunctionPass(ID), R(R) {}

  void getAnalysisUsage(AnalysisUsage &Usage) const override { Usage.setPreservesAll(); }

  bool runOnFunction(Function &F) override {
    if (R.Dialogue && !F.hasAvailableExternallyLinkage())
      consult(F, R);
    for (StringRef Name : AllowedSwitches)
      if (cl::Option *Option = cl::getRegisteredOptions().lookup(Name))
        Option->reset();
    Hoists = true;
    bool IsOrdered = false, HasMoves = false;
    for (const auto &[Name, Value] : R.adviceFor(F.getName()).Switches) {
      requireKnown("switch", Name, AllowedSwitches);
      // LLVM's list holds a scheduler for VLIW machines too, which has no model of ours.
      if ((Name == "pre-RA-sched" && !StringRef(Value).starts_with("list-")) ||
          (Name == "order-moves" && !Regex("^[0-9]{1,9}(,[0-9]{1,9}){0,99}$").match(Value)))
        fail("the switch " + Name + " does not take the value " + Value);
      setOption(Name, Value);
      IsOrdered |= Name == "misched" && StringRef(Value).ends_with("-order");
      HasMoves |= Name == "order-moves";
      Hoists &= Name != NoHoisting || Value == "false";
    }
    if (HasMoves && !IsOrdered)
      fail("order-moves needs misched to name one of our orders");
    return false;
  }

  bool isEnabled() const override { return !Hoists; }

  bool shouldRunPass(StringRef Name, StringRef) const override {
    return Name != "early-machinelicm";
  }

  Request &R;
  bool Hoists = true;
};

} // namespace

void setOption(StringRef Name, StringRef Value) {
  cl::Option *Option = cl::getRegisteredOptions().lookup(Name); // x86's may not be linked
  if (!Option || Option->addOccurrence(0, Name, Value))
    fail("the switch " + Name + " does not take the value " + Value);
}

void setFileOptions(const Request &R) {
  for (const auto &[Name, Value] : R.Options) {
    requireKnown("option", Name, FileOptions);
    setOption(Name, Value);
  }
}

Pass *createSwitchPass(Request &R, LLVMContext &Context) {
  auto *Switches = new SwitchPass(R);
  Context.setOptPassGate(*Switches);
  return Switches;
}

} // namespace rlens
