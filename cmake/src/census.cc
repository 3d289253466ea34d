#include "machine.h"
#include "passes.h"

#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/CodeGen/TargetInstrInfo.h"
#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

using namespace llvm;

namespace rlens {
namespace {

std::map<StringRef, double> countsOf(const MachineBasicBlock &Block, const TargetSchedModel &Model,
                                     const BitVector &VectorRegisters) {
  const TargetRegisterInfo &Target = *Block.getParent()->getSubtarget().getRegisterInfo();
  const TargetInstrInfo *Info = Model.getInstrInfo();
  auto IsCopy = [&](auto &I) { return Info->isCopyInstr(I).has_value(); };
  auto IsLoad = [](auto &I) { return I.mayLoad(); };
  auto IsStore = [](auto &I) { return I.mayStore(); };
  auto IsMove = [&](auto &I) { return IsCopy(I) || I.mayStore() || I.canFoldAsLoad(); };
  auto IsWide = [&](auto &I) {
    return any_of(I.explicit_operands(), [&](const MachineOperand &Operand) {
      return Operand.isReg() && Operand.getReg().isPhysical() &&
             StringRef(Target.getName(Operand.getReg())).starts_with("ZMM");
    });
  };
  auto Counted = filter_to_vector(make_pointer_range(Block), [](auto *I) { return isCounted(*I); });
  auto OnVectors = filter_to_vector(Counted, [&](auto *I) { return usesAny(*I, VectorRegisters); });
  auto All = make_pointee_range(Counted), Vector = make_pointee_range(OnVectors);
  Cycles Modelled = modelCycles(Block, Model);
  return {{"instructions", Counted.size()},
          {"spills", count_if(All, [&](auto &I) { return spills(I, Info); })},
          {"reloads", count_if(All, [&](auto &I) { return reloads(I, Info); })},
          {"copies", count_if(All, IsCopy)},
          {"loads", count_if(All, IsLoad)},
          {"stores", count_if(All, IsStore)},
          {"branches", count_if(All, [](auto &I) { return I.isBranch(); })},
          {"calls", count_if(All, [](auto &I) { return I.isCall(); })},
          {"vector", OnVectors.size()},
          {"vector_moves", count_if(Vector, IsMove)},
          {"vector_copies", count_if(Vector, IsCopy)},
          {"vector_loads", count_if(Vector, IsLoad)},
          {"vector_stores", count_if(Vector, IsStore)},
          {"wide", count_if(Vector, IsWide)},
          {"throughput", Modelled.Throughput},
          {"latency", Modelled.Latency},
          {"cycles", Modelled.Simulated},
          {"work", Modelled.Work}};
}

/// JSON writes a whole number without a point.
void add(json::Value &Sum, double Count) { Sum = Sum.getAsNumber().value_or(0) + Count; }

/// The function's own instruction set, with the scheduling model of the CPU that will run it.
const TargetSubtargetInfo &subtargetOn(StringRef Core, const MachineFunction &MF) {
  if (Core.empty())
    return MF.getSubtarget();
  if (!MF.getSubtarget().isCPUStringValid(Core))
    fail("LLVM knows no core named " + Core);
  const Function &F = MF.getFunction();
  Module Apart("", F.getContext());
  Function *Twin = Function::Create(F.getFunctionType(), GlobalValue::ExternalLinkage, "", Apart);
  Twin->setAttributes(F.getAttributes());
  Twin->addFnAttr("tune-cpu", Core);
  return *MF.getTarget().getSubtargetImpl(*Twin);
}

struct CensusPass final : ReportingPass<CensusPass> {
  using ReportingPass::ReportingPass;

  bool runOnMachineFunction(MachineFunction &MF) override {
    TargetSchedModel Model;
    Model.init(&subtargetOn(R.Core, MF));
    Loops Nest(MF);
    BitVector VectorRegisters = registersHolding(MF, MVT::v4f32);
    json::Object &Report = Out[MF.getName().str()];
    json::Object All, Hot, Weighted;
    for (const MachineBasicBlock &Block : MF) {
      double Runs = Nest.Frequencies.getBlockFreqRelativeToEntryBlock(&Block);
      for (auto [Name, Count] : countsOf(Block, Model, VectorRegisters)) {
        add(All[Name], Count);
        add(Hot[Name], Nest.isHot(&Block) * Count);
        add(Weighted[Name], Runs * Count);
      }
    }
    Report["code"] = std::move(All);
    Report["hot_loop"] = std::move(Hot);
    Report["weighted"] = std::move(Weighted);
    const MCSchedModel &Core = *Model.getMCSchedModel();
    Report["core"] = json::Object{{"name", Model.getSubtargetInfo()->getTuneCPU().str()},
                                  {"width", Core.IssueWidth},
                                  {"window", Core.MicroOpBufferSize},
                                  {"load_latency", Core.LoadLatency}};
    if (auto Runs = MF.getFunction().getEntryCount())
      Report["runs"] = double(*Runs);
    endTryOut(MF.getFunction(), Report);
    return false;
  }
};

} // namespace

Pass *createCensusPass(const Request &R, Reports &Out) { return new CensusPass(R, Out); }

} // namespace rlens
