#include "machine.h"
#include "passes.h"

#include "llvm/CodeGen/TargetInstrInfo.h"
#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

using namespace llvm;

namespace rlens {
namespace {

struct Counts {
  double Instructions = 0, Spills = 0, Reloads = 0, Copies = 0, Loads = 0, Stores = 0;
  double Vector = 0, VectorMoves = 0, Throughput = 0, Latency = 0, Total = 0, Work = 0;
  double Wide = 0, VectorCopies = 0, VectorLoads = 0, VectorStores = 0, Branches = 0, Calls = 0;

  Counts(const MachineBasicBlock &Block, const TargetSchedModel &Model,
         const BitVector &VectorRegisters) {
    const TargetRegisterInfo &Target = *Block.getParent()->getSubtarget().getRegisterInfo();
    auto IsWide = [&](const MachineOperand &Operand) {
      return Operand.isReg() && Operand.getReg().isPhysical() &&
             StringRef(Target.getName(Operand.getReg())).starts_with("ZMM");
    };
    const TargetInstrInfo *Info = Model.getInstrInfo();
    for (const MachineInstr &Instruction : Block) {
      if (!isCounted(Instruction))
        continue;
      ++Instructions;
      Spills += spills(Instruction, Info);
      Reloads += reloads(Instruction, Info);
      bool IsCopy = Info->isCopyInstr(Instruction).has_value();
      bool IsVector = usesAny(Instruction, VectorRegisters);
      Copies += IsCopy;
      Vector += IsVector;
      VectorMoves += IsVector && (IsCopy || Instruction.mayStore() || Instruction.canFoldAsLoad());
      Loads += Instruction.mayLoad();
      Stores += Instruction.mayStore();
      Wide += IsVector && any_of(Instruction.explicit_operands(), IsWide);
      VectorCopies += IsVector && IsCopy;
      VectorLoads += IsVector && Instruction.mayLoad();
      VectorStores += IsVector && Instruction.mayStore();
      Branches += Instruction.isBranch();
      Calls += Instruction.isCall();
    }
    Cycles Modelled = modelCycles(Block, Model);
    Throughput = Modelled.Throughput;
    Work = Modelled.Work;
    Latency = Modelled.Latency;
    Total = Modelled.Simulated;
  }

  /// Adds `Times` of these counts to `Sums`. JSON writes a whole number without a point.
  void addTo(json::Object &Sums, double Times) const {
    std::pair<StringLiteral, double> Fields[] = {{"instructions", Instructions},
                                                 {"spills", Spills},
                                                 {"reloads", Reloads},
                                                 {"copies", Copies},
                                                 {"loads", Loads},
                                                 {"stores", Stores},
                                                 {"throughput", Throughput},
                                                 {"latency", Latency},
                                                 {"cycles", Total},
                                                 {"work", Work},
                                                 {"vector", Vector},
                                                 {"vector_moves", VectorMoves},
                                                 {"wide", Wide},
                                                 {"vector_copies", VectorCopies},
                                                 {"vector_loads", VectorLoads},
                                                 {"vector_stores", VectorStores},
                                                 {"branches", Branches},
                                                 {"calls", Calls}};
    for (auto [Name, Count] : Fields) {
      double Sum = Sums.getNumber(Name).value_or(0) + Times * Count;
      Sums[Name] = Sum;
    }
  }
};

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
    json::Object All, Hot, Weighted;
    for (const MachineBasicBlock &Block : MF) {
      Counts InBlock(Block, Model, VectorRegisters);
      InBlock.addTo(All, 1);
      InBlock.addTo(Hot, Nest.isHot(&Block));
      InBlock.addTo(Weighted, Nest.Frequencies.getBlockFreqRelativeToEntryBlock(&Block));
    }
    json::Object &Report = Out[MF.getName().str()];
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
    endTryOut(Report);
    return false;
  }
};

} // namespace

Pass *createCensusPass(const Request &R, Reports &Out) { return new CensusPass(R, Out); }

} // namespace rlens
