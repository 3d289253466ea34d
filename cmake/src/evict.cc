#include "passes.h"
#include "pressure.h"

#include "llvm/CodeGen/CalcSpillWeights.h"
#include "llvm/CodeGen/LiveRangeEdit.h"
#include "llvm/CodeGen/LiveStacks.h"
#include "llvm/CodeGen/Spiller.h"
#include "llvm/CodeGen/VirtRegMap.h"
#include "llvm/Support/CommandLine.h"

using namespace llvm;

namespace rlens {
namespace {

cl::opt<NextUse> NextUseMode("next-use-spills", cl::init(NextUse::Off),
                             cl::values(clEnumValN(NextUse::Tight, "tight", ""),
                                        clEnumValN(NextUse::Loose, "loose", ""),
                                        clEnumValN(NextUse::Clean, "clean", "")));

struct EvictPass final : ReportingPass<EvictPass>, LiveRangeEdit::Delegate {
  using ReportingPass::ReportingPass;

  void getAnalysisUsage(AnalysisUsage &Usage) const override {
    Usage.addRequired<AAResultsWrapperPass>();
    Usage.addRequired<LiveIntervalsWrapperPass>();
    Usage.addRequired<LiveStacksWrapperLegacy>();
    Usage.addRequired<VirtRegMapWrapperLegacy>();
    ReportingPass::getAnalysisUsage(Usage);
  }

  bool runOnMachineFunction(MachineFunction &MF) override {
    ArrayRef<RangeHint> Hints = R.adviceFor(MF.getName()).RegAlloc;
    MachineRegisterInfo &Registers = MF.getRegInfo();
    if (NextUseMode == NextUse::Off &&
        none_of(Hints, [](const RangeHint &Hint) { return Hint.Evict.has_value(); })) {
      requireRanges(MF, Hints);
      return false;
    }

    LiveIntervals &Intervals = getAnalysis<LiveIntervalsWrapperPass>().getLIS();
    VirtRegMap &Map = getAnalysis<VirtRegMapWrapperLegacy>().getVRM();
    LiveStacks &Stacks = getAnalysis<LiveStacksWrapperLegacy>().getLS();
    Loops Nest(MF);
    VirtRegAuxInfo Weights(MF, Intervals, Map, Nest.Info, Nest.Frequencies);
    std::unique_ptr<Spiller> Spill(createInlineSpiller(
        {Intervals, Stacks, Nest.Dominators, Nest.Frequencies}, MF, Map, Weights));
    AAResults &Aliases = getAnalysis<AAResultsWrapperPass>().getAAResults();
    auto ToStack = [&](ArrayRef<Register> Values) {
      Map.grow();
      for (Register Victim : Values) {
        // Recomputing an earlier victim at its uses may have left this one dead.
        if (Registers.reg_nodbg_empty(Victim))
          continue;
        SmallVector<Register> Pieces;
        LiveRangeEdit Edit(&Intervals.getInterval(Victim), Pieces, MF, Intervals, &Map, this);
        Spill->spill(Edit);
        // Greedy's spiller must not take them for pieces of a range that it has split itself.
        for (Register Piece : Pieces)
          Map.setIsSplitFromReg(Piece, Register());
      }
    };
    // A report numbers the ranges that this leaves, so it comes before any hint.
    if (NextUseMode != NextUse::Off)
      ToStack(spillByNextUse(MF, Intervals, Nest, Aliases, NextUseMode));
    requireRanges(MF, Hints);
    std::vector<Register> Victims = chooseVictims(MF, Intervals, Nest, Hints);
    size_t Chosen = Victims.size();
    erase_if(Victims,
             [&](Register Victim) { return reloadAtUses(Victim, MF, Intervals, Aliases); });
    Out[MF.getName().str()]["reloaded"] = Chosen - Victims.size();
    ToStack(Victims);
    return true;
  }

  static void requireRanges(const MachineFunction &MF, ArrayRef<RangeHint> Hints) {
    const MachineRegisterInfo &Registers = MF.getRegInfo();
    for (const RangeHint &Hint : Hints)
      if (unsigned(Hint.Range) >= Registers.getNumVirtRegs() ||
          Registers.reg_nodbg_empty(Register::index2VirtReg(Hint.Range)))
        fail("function " + MF.getName() + " has no live range " + Twine(Hint.Range));
  }

  /// In the order of the hints, each range that is still live where the hot loop is too full.
  static std::vector<Register> chooseVictims(const MachineFunction &MF,
                                             const LiveIntervals &Intervals, const Loops &Nest,
                                             ArrayRef<RangeHint> Hints) {
    RegisterClassInfo Classes;
    Classes.runOnMachineFunction(MF);
    std::vector<Register> Victims;
    for (const auto &[Bank, Ranges] : groupRanges(MF, Intervals)) {
      if (Bank == "other") // flags and tiles: not all of them can be spilled
        continue;
      Pressure InBank(Ranges, MF, Intervals, Classes, Nest);
      DenseMap<Register, const LiveInterval *> Left;
      for (const LiveInterval *Range : Ranges)
        Left[Range->reg()] = Range;
      for (const RangeHint &Hint : Hints) {
        const LiveInterval *Range = Left.lookup(Register::index2VirtReg(Hint.Range));
        if (!Hint.Evict || !Range || !Range->isSpillable() ||
            InBank.peakIn(*Range, true) <= std::max(0, InBank.limit() - *Hint.Evict))
          continue;
        InBank.remove(*Range);
        Left.erase(Range->reg());
        Victims.push_back(Range->reg());
      }
    }
    return Victims;
  }
};

} // namespace

Pass *createEvictPass(const Request &R, Reports &Out) { return new EvictPass(R, Out); }

} // namespace rlens
