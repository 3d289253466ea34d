#include "pressure.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/CodeGen/MachineInstrBuilder.h"
#include "llvm/CodeGen/MachineRegisterInfo.h"
#include "llvm/CodeGen/TargetInstrInfo.h"

using namespace llvm;

namespace rlens {
namespace {

constexpr int MaxPlans = 6; // of one block; each learns which values the last could not keep

struct Mention {
  unsigned At;
  bool Reads, Writes;
};

/// A run of one value's mentions, from `First` to `Last`, over which it stays in a register.
struct Stay {
  size_t First, Last;
  bool Inherited; ///< it was in the register when the block began
  bool Evicted = false;
};

/// One value, as one block sees it.
struct Tenant {
  SmallVector<Mention> Mentions;
  bool LiveIn = false, LiveOut = false, Fixed = false;
  bool Repeatable = false; ///< its load can be made again, so it needs no slot
  bool OnStack = false;    ///< outside this block
  bool Kept = false;       ///< a busier block has it in a register at its ends

  SmallVector<Stay> Stays;
  size_t Next = 0;
  bool Dirty = false, Ousted = false;

  bool isWritten() const {
    return any_of(Mentions, [](const Mention &M) { return M.Writes; });
  }
  bool isLiveBefore(size_t N) const { return N < Mentions.size() ? Mentions[N].Reads : LiveOut; }
};

/// The values of one register file in one block.
class BlockPlan {
public:
  BlockPlan(MachineBasicBlock &Block, ArrayRef<Register> Bank, LiveIntervals &Intervals,
            AAResults &Aliases, const DenseMap<Register, bool> &Settled)
      : Block(Block), Intervals(Intervals), Aliases(Aliases),
        Registers(Block.getParent()->getRegInfo()) {
    DenseSet<Register> InBank(from_range, Bank);
    for (Register Reg : Bank)
      if (Intervals.hasInterval(Reg) && Intervals.isLiveInToMBB(Intervals.getInterval(Reg), &Block))
        Tenants[Reg].LiveIn = true;
    for (MachineInstr &I : Block) {
      if (I.isDebugInstr())
        continue;
      SmallVector<Register, 4> &Named = Operands.emplace_back();
      for (const MachineOperand &Operand : I.operands())
        if (Operand.isReg() && InBank.contains(Operand.getReg()) &&
            !is_contained(Named, Operand.getReg())) {
          auto [Reads, Writes] = I.readsWritesVirtualRegister(Operand.getReg());
          Tenant &T = Tenants[Named.emplace_back(Operand.getReg())];
          T.Mentions.push_back({unsigned(Code.size()), Reads, Writes});
          T.Fixed |= I.isTerminator() || I.isInlineAsm() || I.isImplicitDef() || !(Reads || Writes);
        }
      Code.push_back(&I);
    }
    for (auto &[Reg, T] : Tenants) {
      const LiveInterval &Range = Intervals.getInterval(Reg);
      T.LiveOut = Intervals.isLiveOutOfMBB(Range, &Block);
      T.Fixed |= !Range.isSpillable() || Range.hasSubRanges();
      if (auto Found = Settled.find(Reg); Found != Settled.end() && !T.Fixed)
        (Found->second ? T.OnStack : T.Kept) = true;
    }
  }

  /// `Cost` is that of a value that must be stored as well as loaded.
  void make(size_t Limit, double Cost) {
    StoreCost = Cost;
    for (int Plan = 0; Plan < MaxPlans; ++Plan)
      if (!walk(Limit, Plan + 1 < MaxPlans))
        break;
  }

  /// Adds to `Settled` whether each value that crosses the block's ends is on the stack there.
  void apply(DenseMap<Register, bool> &Settled, std::vector<Register> &Homes) {
    SmallVector<std::pair<Register, SmallVector<SlotIndex>>> Repeated;
    for (auto &[Reg, T] : Tenants) {
      if ((T.LiveIn || T.LiveOut) && Settled.try_emplace(Reg, T.OnStack).second && T.OnStack)
        Homes.push_back(Reg);
      if (T.Ousted && T.Repeatable)
        Repeated.emplace_back(Reg, usesWithinStays(T));
      else if (T.OnStack ? !T.Stays.empty() : T.Ousted)
        rewrite(Reg, T, Homes);
    }
    // These go last, because folding a load replaces the instruction that uses it.
    for (const auto &[Reg, Shared] : Repeated)
      reloadAtUses(Reg, *Block.getParent(), Intervals, Aliases, Shared);
  }

private:
  /// Belady's rule. Returns whether it has put a value on the stack, and so must begin again.
  bool walk(size_t Limit, bool MayBanish) {
    SmallVector<std::pair<Register, Tenant> *> Held;
    bool Banished = false;
    for (auto &Entry : Tenants) {
      Tenant &T = Entry.second;
      T.Stays.clear();
      T.Next = T.Ousted = false;
      T.Dirty = T.isWritten();
      if (T.LiveIn && !T.OnStack) {
        T.Stays.push_back({0, size_t(-1), true});
        Held.push_back(&Entry);
      }
    }
    auto Trim = [&](size_t Room, unsigned Now, ArrayRef<Register> Needed) {
      while (Held.size() > Room) {
        auto Wait = [&](std::pair<Register, Tenant> *Entry) {
          return is_contained(Needed, Entry->first) ? 0 : waitOf(*Entry, Now, MayBanish);
        };
        auto Last = max_element(Held, [&](auto *A, auto *B) { return Wait(A) < Wait(B); });
        if (!Wait(*Last))
          return;
        Tenant &T = (*Last)->second;
        T.Ousted = T.Stays.back().Evicted = true;
        if (crossesAnEnd(T))
          T.OnStack = Banished = true;
        Held.erase(Last);
      }
    };
    for (auto [Now, Named] : enumerate(Operands)) {
      // An instruction needs registers for what it reads, and then for what it writes.
      for (bool Reading : {true, false}) {
        for (Register Reg : Named) {
          auto *Entry = &*Tenants.find(Reg);
          Tenant &T = Entry->second;
          if (T.Next == T.Mentions.size() || T.Mentions[T.Next].At != Now ||
              T.Mentions[T.Next].Reads != Reading)
            continue;
          if (!is_contained(Held, Entry)) {
            T.Stays.push_back({T.Next, T.Next, false});
            T.Dirty = false;
            Held.push_back(Entry);
          }
          T.Dirty |= T.Mentions[T.Next].Writes;
          T.Stays.back().Last = T.Next++;
        }
        Trim(Limit, Now, Named);
        erase_if(Held, [](auto *Entry) {
          const Tenant &T = Entry->second;
          return !T.isLiveBefore(T.Next) || (T.OnStack && T.Next == T.Mentions.size());
        });
      }
    }
    return Banished;
  }

  /// Whether giving up its register now leaves it without one at the block's start or end.
  static bool crossesAnEnd(const Tenant &T) {
    return !T.OnStack && (T.Next == 0 || T.Next == T.Mentions.size() || !T.isWritten()) &&
           (T.LiveOut || T.Next == 0);
  }

  /// How long its register would be free, for each access to memory that this costs; 0 if never.
  double waitOf(std::pair<Register, Tenant> &Entry, unsigned Now, bool MayBanish) {
    auto &[Reg, T] = Entry;
    if (T.Fixed || (crossesAnEnd(T) && (T.Kept || !MayBanish)))
      return 0;
    if (T.Mentions.empty())
      return 4.0 * Code.size();
    if (Asked.insert(Reg).second)
      T.Repeatable = !T.LiveIn && !T.LiveOut && canReload(Reg, *Block.getParent(), Aliases);
    bool Wraps = T.Next == T.Mentions.size();
    size_t Due = Wraps ? Code.size() + T.Mentions[0].At : T.Mentions[T.Next].At;
    return (Due - Now + 1) / (T.Dirty && !T.Repeatable ? StoreCost : 1);
  }

  /// Those that follow another use with no eviction between.
  SmallVector<SlotIndex> usesWithinStays(const Tenant &T) const {
    SmallVector<SlotIndex> Uses;
    for (const Stay &S : T.Stays)
      for (size_t N = std::max<size_t>(S.First, 1) + 1; N <= S.Last; ++N)
        Uses.push_back(Intervals.getInstructionIndex(*Code[T.Mentions[N].At]));
    return Uses;
  }

  /// Between its stays the value is in `Home`, which the spiller then turns into a stack slot.
  void rewrite(Register Value, const Tenant &T, std::vector<Register> &Homes) {
    Register Fresh = Registers.cloneVirtualRegister(Value);
    Register Home = T.OnStack ? Value : Fresh, Working = T.OnStack ? Fresh : Value;
    bool Saved = T.OnStack;
    for (const Stay &S : T.Stays) {
      ArrayRef<Mention> Own = ArrayRef(T.Mentions).slice(S.First, S.Last + 1 - S.First);
      bool Leaves = S.Evicted || T.OnStack, Arrives = !S.Inherited && Own.front().Reads;
      bool Written = any_of(Own, [](const Mention &M) { return M.Writes; });
      bool Stores = Leaves && T.isLiveBefore(S.Last + 1) && (Written || !Saved);
      Saved = Stores || (Saved && !Written) || T.OnStack;
      // The spiller may fold a lone mention into its instruction.
      bool Lone = Own.size() == 1 && !S.Inherited && (Leaves || !T.isLiveBefore(S.Last + 1)) &&
                  (Stores || !Written);
      for (const Mention &M : Own)
        Code[M.At]->substituteRegister(Value, Lone ? Home : Working, 0,
                                       *Registers.getTargetRegisterInfo());
      if (Arrives && !Lone)
        copy(Working, Home, Code[Own.front().At]->getIterator());
      if (Stores && !Lone)
        copy(Home, Working, std::next(Code[Own.back().At]->getIterator()));
    }
    Registers.markUsesInDebugValueAsUndef(Value);
    Intervals.removeInterval(Value);
    for (Register Reg : {Home, Working}) {
      Registers.clearKillFlags(Reg);
      LiveInterval &Range = Intervals.createAndComputeVirtRegInterval(Reg);
      SmallVector<LiveInterval *> Pieces;
      if (Reg == Working && !Range.empty())
        Intervals.splitSeparateComponents(Range, Pieces);
    }
    if (!T.OnStack)
      Homes.push_back(Home);
  }

  void copy(Register To, Register From, MachineBasicBlock::iterator Before) {
    const TargetInstrInfo &Info = *Block.getParent()->getSubtarget().getInstrInfo();
    Intervals.InsertMachineInstrInMaps(
        *BuildMI(Block, Before, DebugLoc(), Info.get(TargetOpcode::COPY), To).addReg(From));
  }

  MachineBasicBlock &Block;
  LiveIntervals &Intervals;
  AAResults &Aliases;
  MachineRegisterInfo &Registers;
  std::vector<MachineInstr *> Code;
  std::vector<SmallVector<Register, 4>> Operands;
  MapVector<Register, Tenant> Tenants;
  DenseSet<Register> Asked;
  double StoreCost = 0;
};

/// Greedy knows better what a call destroys, and nothing can be put inside a bundle or a label.
bool isPlain(const MachineBasicBlock &Block) {
  return !Block.isEHPad() && none_of(Block.instrs(), [](const MachineInstr &I) {
    return I.isCall() || I.isBundled() || I.isLabel();
  });
}

} // namespace

std::vector<Register> spillByNextUse(MachineFunction &MF, LiveIntervals &Intervals,
                                     const Loops &Nest, AAResults &Aliases, NextUse Mode) {
  RegisterClassInfo Classes;
  Classes.runOnMachineFunction(MF);
  std::vector<Register> Homes;
  DenseMap<Register, bool> Settled;
  // General registers go last: a load that is repeated keeps its address alive.
  for (StringRef Bank : {"mask", "vector", "general"}) {
    auto Ranges = groupRanges(MF, Intervals)[Bank];
    Pressure InBank(Ranges, MF, Intervals, Classes, Nest);
    if (InBank.peak() <= InBank.limit())
      continue;
    auto Members = map_to_vector(Ranges, [](const LiveInterval *Range) { return Range->reg(); });
    for (MachineBasicBlock *Block : Nest.busiestBlocks(MF))
      if (isPlain(*Block)) {
        BlockPlan Plan(*Block, Members, Intervals, Aliases, Settled);
        Plan.make(InBank.limit() - (Mode == NextUse::Loose), Mode == NextUse::Clean ? 8 : 2);
        Plan.apply(Settled, Homes);
      }
  }
  return Homes;
}

} // namespace rlens
