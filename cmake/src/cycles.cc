#include "machine.h"

#include "llvm/CodeGen/MachineFunction.h"
#include "llvm/CodeGen/PseudoSourceValue.h"
#include "llvm/CodeGen/TargetInstrInfo.h"
#include "llvm/CodeGen/TargetRegisterInfo.h"

using namespace llvm;

namespace rlens {
namespace {

// An instruction cannot enter the core until the one this far ahead of it has started.
constexpr size_t Window = 96;

struct Operation {
  /// Waits `Delay` cycles after the start of `Source`; one that is not earlier is last turn's.
  struct Input {
    size_t Source;
    unsigned Delay;
  };
  SmallVector<Input, 4> Inputs;
  ArrayRef<MCWriteProcResEntry> Ports;
  unsigned MicroOps;
  bool OnlyMoves;
};

std::vector<Operation> readOperations(const MachineBasicBlock &Block,
                                      const TargetSchedModel &Model) {
  const TargetRegisterInfo &Target = *Block.getParent()->getSubtarget().getRegisterInfo();
  struct Writer {
    const MachineInstr *Instruction;
    unsigned Operand;
    size_t Number;
  };
  DenseMap<unsigned, Writer> Units;
  DenseMap<const PseudoSourceValue *, size_t> Slots;
  std::vector<Operation> Operations;
  // A second reading of a loop meets the writers that the first has left behind.
  for (int Reading = 0; Reading <= Block.isSuccessor(&Block); ++Reading) {
    Operations.clear();
    for (const MachineInstr &Instruction : Block) {
      if (Instruction.isMetaInstruction())
        continue;
      size_t Number = Operations.size();
      Operation &Op = Operations.emplace_back();
      Op.MicroOps = Model.getNumMicroOps(&Instruction);
      const TargetInstrInfo *Info = Model.getInstrInfo();
      Op.OnlyMoves = Info->isCopyInstr(Instruction) || Instruction.getSpillSize(Info) ||
                     Instruction.getRestoreSize(Info);
      if (const MCSchedClassDesc *Class =
              Model.hasInstrSchedModel() ? Model.resolveSchedClass(&Instruction) : nullptr;
          Class && Class->isValid())
        Op.Ports = {Model.getWriteProcResBegin(Class), Model.getWriteProcResEnd(Class)};
      for (const MachineOperand &Use : Instruction.all_uses())
        if (Use.getReg().isPhysical() && !Use.isUndef())
          if (Writer W = Units.lookup(unsigned(*Target.regunits(Use.getReg()).begin()));
              W.Instruction)
            Op.Inputs.push_back(
                {W.Number, Model.computeOperandLatency(W.Instruction, W.Operand, &Instruction,
                                                       Use.getOperandNo())});
      for (const MachineMemOperand *Memory : Instruction.memoperands())
        if (auto Slot = Slots.find(Memory->getPseudoValue());
            Memory->isLoad() && Slot != Slots.end())
          Op.Inputs.push_back({Slot->second, 1});
      for (const MachineMemOperand *Memory : Instruction.memoperands())
        if (Memory->isStore() && Memory->getPseudoValue())
          Slots[Memory->getPseudoValue()] = Number;
      for (const MachineOperand &Def : Instruction.all_defs())
        if (Def.getReg().isPhysical())
          for (MCRegUnit Unit : Target.regunits(Def.getReg()))
            Units[unsigned(Unit)] = {&Instruction, Def.getOperandNo(), Number};
    }
  }
  return Operations;
}

double throughput(ArrayRef<Operation> Operations, const TargetSchedModel &Model, bool OfWork) {
  std::vector<unsigned> Busy(Model.getNumProcResourceKinds() + 1);
  for (const Operation &Op : Operations) {
    if (OfWork && Op.OnlyMoves)
      continue;
    Busy.back() += OfWork ? 0 : Op.MicroOps * Model.getMicroOpFactor();
    for (const MCWriteProcResEntry &Use : Op.Ports)
      Busy[Use.ProcResourceIdx] +=
          Use.ReleaseAtCycle * Model.getResourceFactor(Use.ProcResourceIdx);
  }
  return double(*max_element(Busy)) / Model.getLatencyFactor();
}

/// Runs some turns, in which `Place` delays an operation whose inputs are ready, and returns the
/// pace that the slowest operation keeps in the second half.
double pace(ArrayRef<Operation> Operations,
            function_ref<unsigned(const Operation &, unsigned Ready)> Place) {
  unsigned Half = std::clamp<size_t>(4 * Window / Operations.size(), 1, 12);
  std::vector<unsigned> Starts(Operations.size()), Midway;
  for (unsigned Turn = 0; Turn < 2 * Half; ++Turn) {
    if (Turn == Half)
      Midway = Starts;
    for (auto [Number, Op] : enumerate(Operations)) {
      unsigned Ready = 0;
      for (auto [Source, Delay] : Op.Inputs)
        if (Turn > 0 || Source < Number)
          Ready = std::max(Ready, Starts[Source] + Delay);
      Starts[Number] = Place(Op, Ready);
    }
  }
  unsigned Slowest = 0;
  for (auto [Late, Early] : zip(Starts, Midway))
    Slowest = std::max(Slowest, Late - Early);
  return double(Slowest) / Half;
}

double simulate(ArrayRef<Operation> Operations, const TargetSchedModel &Model) {
  std::vector<std::vector<unsigned>> Busy(Model.getNumProcResourceKinds()); // by port and cycle
  std::vector<unsigned> Started, Open(Busy.size()); // a port has no room before its open cycle
  double Entry = 0;
  auto Load = [&](unsigned Port, unsigned Cycle) -> unsigned & {
    if (Cycle >= Busy[Port].size())
      Busy[Port].resize(2 * Cycle + 1);
    return Busy[Port][Cycle];
  };
  auto IsFull = [&](unsigned Port, unsigned Cycle) {
    return Load(Port, Cycle) >= std::max(1u, Model.getProcResource(Port)->NumUnits);
  };
  return pace(Operations, [&](const Operation &Op, unsigned Ready) {
    Entry += double(Op.MicroOps) / Model.getIssueWidth();
    if (Started.size() >= Window)
      Entry = std::max<double>(Entry, Started[Started.size() - Window]);
    unsigned Start = std::max<unsigned>(Ready, Entry);
    for (const MCWriteProcResEntry &Use : Op.Ports) {
      unsigned &First = Open[Use.ProcResourceIdx];
      for (First = std::max<unsigned>(First, Entry); IsFull(Use.ProcResourceIdx, First);)
        ++First;
      Start = std::max(Start, First);
    }
    while (any_of(Op.Ports, [&](auto &Use) { return IsFull(Use.ProcResourceIdx, Start); }))
      ++Start;
    for (const MCWriteProcResEntry &Use : Op.Ports)
      for (unsigned Left = Use.ReleaseAtCycle, Cycle = Start; Left > 0; --Left) {
        while (IsFull(Use.ProcResourceIdx, Cycle))
          ++Cycle;
        ++Load(Use.ProcResourceIdx, Cycle);
      }
    return Started.emplace_back(Start);
  });
}

} // namespace

Cycles modelCycles(const MachineBasicBlock &Block, const TargetSchedModel &Model) {
  std::vector<Operation> Operations = readOperations(Block, Model);
  if (Operations.empty())
    return {0, 0, 0, 0};
  double Throughput = throughput(Operations, Model, false);
  double Latency = pace(Operations, [](const Operation &, unsigned Ready) { return Ready; });
  return {Throughput, throughput(Operations, Model, true), Latency,
          std::max({Throughput, Latency, simulate(Operations, Model)})};
}

} // namespace rlens
