// Machine schedulers that order a function's busiest blocks, and leave the rest to LLVM's.
// LLVM's own trades registers for latency that an out-of-order core hides anyway.
#include "machine.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/CodeGen/LiveIntervals.h"
#include "llvm/CodeGen/MachineScheduler.h"
#include "llvm/CodeGen/RegisterClassInfo.h"
#include "llvm/Support/CommandLine.h"

#include <random>

using namespace llvm;

namespace rlens {
namespace {

// Seeds, joined by commas. Each adds some random moves, so a search can build on its best order.
cl::opt<std::string> OrderMoves("order-moves", cl::init(""));

enum class Rule { Source, Tight, Early };
constexpr size_t MaxMoved = 1500; // instructions; moving each costs as much as reading them all
constexpr int Reach = 10;         // how far a load is hoisted, or a random move goes

/// An order of a region's instructions. It changes only by moves within their dependences.
class Order {
public:
  Order(ScheduleDAGMILive &DAG, const RegisterClassInfo &Classes) : Touched(DAG.SUnits.size()) {
    const MachineRegisterInfo &Registers = DAG.MRI;
    const LiveIntervals &Intervals = *DAG.getLIS();
    SlotIndex Start = Intervals.getInstructionIndex(*DAG.SUnits.front().getInstr()).getBaseIndex();
    SlotIndex End = Intervals.getInstructionIndex(*DAG.SUnits.back().getInstr()).getDeadSlot();
    DenseMap<Register, unsigned> Numbers;
    DenseMap<const TargetRegisterClass *, StringRef> BankNames;
    SmallVector<StringRef> Banks;
    auto Note = [&](Register Reg) {
      auto [Found, IsNew] = Numbers.try_emplace(Reg, Values.size());
      if (!IsNew)
        return Found->second;
      const TargetRegisterClass *Class = Registers.getRegClass(Reg);
      if (!BankNames.contains(Class))
        BankNames[Class] = bankOf(DAG.MF, *Class);
      if (!is_contained(Banks, BankNames[Class]))
        Banks.push_back(BankNames[Class]);
      unsigned Bank = find(Banks, BankNames[Class]) - Banks.begin();
      // Greedy seldom fits a loop that needs the very last register throughout.
      Limits[Bank] = std::max<int>(Limits[Bank], Classes.getNumAllocatableRegs(Class) - 1);
      const LiveInterval &Range = Intervals.getInterval(Reg);
      Values.push_back({Bank, Range.liveAt(Start), Range.liveAt(End), 0});
      return Found->second;
    };
    for (SUnit &Node : DAG.SUnits) {
      Nodes.push_back(&Node);
      for (const MachineOperand &Operand : Node.getInstr()->operands())
        if (Operand.isReg() && Operand.getReg().isVirtual()) {
          Touched[Node.NodeNum].push_back(Note(Operand.getReg()));
          ++Values[Touched[Node.NodeNum].back()].Touches;
        }
    }
    for (unsigned N = 0; N < Registers.getNumVirtRegs(); ++N)
      if (Register Reg = Register::index2VirtReg(N); !Registers.reg_nodbg_empty(Reg) &&
                                                     Intervals.hasInterval(Reg) &&
                                                     Intervals.getInterval(Reg).liveAt(Start))
        Note(Reg);
    Now = cost();
  }

  /// Sinks and hoists each instruction as far as it goes, wherever values then live less long.
  void tighten() {
    auto IsTighter = [](Cost New, Cost Old) { return New < Old; };
    for (int Sweep = 0, Count = Nodes.size(); Sweep < 3; ++Sweep) {
      for (int At = Count - 1; At >= 0; --At)
        tryMove(At, Count, IsTighter);
      for (int At = 0; At < Count; ++At)
        tryMove(At, -Count, IsTighter);
    }
  }

  /// Spends the spare registers on starting loads sooner.
  void hoistLoads() {
    for (size_t At = 0; At < Nodes.size(); ++At)
      if (Nodes[At]->getInstr()->mayLoad())
        for (int Distance = Reach; Distance && !tryMove(At, -Distance, fits);)
          Distance /= 2;
  }

  void shuffle(unsigned Seed) {
    std::minstd_rand Draw(Seed); // the standard fixes its numbers, so the code is the same anywhere
    for (size_t Left = Nodes.size() * (1 + Seed % 4) / 3; Left; --Left) {
      int At = Draw() % Nodes.size();
      tryMove(At, int(Draw() % (2 * Reach + 1)) - Reach, fits);
    }
  }

  std::vector<SUnit *> Nodes;

private:
  struct Value {
    unsigned Bank;
    bool LiveIn, LiveOut;
    int Touches;
  };
  /// Summed over the instructions: the live values that have no register, and all of them.
  using Cost = std::pair<long, long>;

  static bool fits(Cost New, Cost Old) { return New.first <= Old.first; }

  Cost cost() const {
    std::array<int, 4> Live{};
    std::vector<int> Seen(Values.size());
    for (const Value &Each : Values)
      Live[Each.Bank] += Each.LiveIn;
    Cost Total;
    for (const SUnit *Node : Nodes) {
      for (unsigned Number : Touched[Node->NodeNum]) {
        const Value &Each = Values[Number];
        Live[Each.Bank] += !Seen[Number]++ && !Each.LiveIn;
        Live[Each.Bank] -= Seen[Number] == Each.Touches && !Each.LiveOut;
      }
      for (auto [Count, Limit] : zip(Live, Limits))
        Total.first += std::max(0, Count - Limit), Total.second += Count;
    }
    return Total;
  }

  /// Stops short of any instruction that it depends on, or that depends on it. The last one stays,
  /// since a comparison there fuses with its branch.
  bool tryMove(int From, int Distance, function_ref<bool(Cost, Cost)> Accepts) {
    int Last = Nodes.size() - 1, Step = Distance < 0 ? -1 : 1, To = From;
    for (SUnit *Node = Nodes[From]; From != Last && To != From + Distance; To += Step) {
      int Next = To + Step;
      if (Next < 0 || Next == Last || Node->isPred(Nodes[Next]) || Node->isSucc(Nodes[Next]))
        break;
    }
    if (To == From)
      return false;
    move(From, To);
    if (Cost New = cost(); Accepts(New, Now))
      return Now = New, true;
    move(To, From);
    return false;
  }

  void move(int From, int To) {
    SUnit *Node = Nodes[From];
    Nodes.erase(Nodes.begin() + From);
    Nodes.insert(Nodes.begin() + To, Node);
  }

  std::vector<Value> Values;
  std::vector<SmallVector<unsigned>> Touched; // by each node
  std::array<int, 4> Limits{};                // of each register file
  Cost Now;
};

template <Rule Chosen> struct OrderStrategy final : GenericScheduler {
  explicit OrderStrategy(const MachineSchedContext *Context)
      : GenericScheduler(Context), Busiest(Loops(*Context->MF).busiestBlocks(*Context->MF)) {}

  void initialize(ScheduleDAGMI *Region) override {
    GenericScheduler::initialize(Region);
    Left.clear();
    IsOurs = !DAG->SUnits.empty() && is_contained(Busiest, DAG->begin()->getParent());
    if (!IsOurs)
      return;
    Order Made(*DAG, *Context->RegClassInfo);
    if (Made.Nodes.size() <= MaxMoved) {
      if (Chosen != Rule::Source)
        Made.tighten();
      if (Chosen == Rule::Early)
        Made.hoistLoads();
      for (StringRef Text : split(OrderMoves, ','))
        if (unsigned Seed; to_integer(Text, Seed, 10))
          Made.shuffle(Seed);
    }
    Left.assign(Made.Nodes.rbegin(), Made.Nodes.rend());
  }

  SUnit *pickNode(bool &IsTop) override {
    if (!IsOurs)
      return GenericScheduler::pickNode(IsTop);
    IsTop = true;
    SUnit *Next = Left.empty() ? nullptr : Left.pop_back_val();
    // LLVM counts down what each node waits for, so this checks the moves independently.
    if (Next && !Next->isTopReady())
      report_fatal_error("an order broke a dependence");
    return Next;
  }

  void schedNode(SUnit *Node, bool IsTop) override {
    if (!IsOurs)
      GenericScheduler::schedNode(Node, IsTop);
  }

  SmallVector<MachineBasicBlock *> Busiest;
  SmallVector<SUnit *> Left; // the next is last
  bool IsOurs = false;
};

template <Rule Chosen> ScheduleDAGInstrs *createScheduler(MachineSchedContext *Context) {
  return createSchedLive<OrderStrategy<Chosen>>(Context);
}

MachineSchedRegistry SourceOrder("source-order", "", createScheduler<Rule::Source>);
MachineSchedRegistry TightOrder("tight-order", "", createScheduler<Rule::Tight>);
MachineSchedRegistry EarlyOrder("early-order", "", createScheduler<Rule::Early>);

} // namespace
} // namespace rlens
