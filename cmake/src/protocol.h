// The requests that rlens-llc takes. docs/rlens-llc.md describes them.
#pragma once

#include "llvm/Support/JSON.h"

#include <map>
#include <string>
#include <vector>

namespace rlens {

constexpr int ProtocolVersion = 1;
constexpr size_t MaxRequestBytes = 64 << 20;

/// The passes that take advice. Each names its part of a request and of a report.
constexpr llvm::StringLiteral RegAllocPass = "regalloc", UnrollPass = "unroll";
/// A pass that only reports.
constexpr llvm::StringLiteral ListingPassName = "listing";
/// What may be asked of the optimiser.
constexpr llvm::StringLiteral SourcesName = "sources", BitcodeName = "bitcode";

/// The optimiser's passes that a function may do without, each with a part of its name in LLVM.
inline const std::map<std::string, llvm::StringRef> SkippablePasses = {
    {"slp", "SLPVectorizer"}, {"vectorize", "LoopVectorize"}, {"unroll", "Unroll"},
    {"hoist", "LICM"},        {"unswitch", "LoopUnswitch"},   {"gvn", "GVN"},
    {"thread", "Threading"},  {"reassociate", "Reassociate"}};

struct RangeHint {
  int Range = 0;
  double WeightScale = 1;
  int Priority = 0;
  std::string Prefer;
  std::optional<int> Evict;
};

struct UnrollHint {
  int Loop = 0, Count = 1;
};

/// What a request says about one function.
struct Advice {
  std::map<std::string, std::string> Switches;
  std::vector<RangeHint> RegAlloc;
  std::vector<UnrollHint> Unroll;
};

struct CallHint {
  std::string Callee;
  int Site = 0;
  bool Inline = false;
};

/// The function that an indirect call mostly reaches, and in what percentage of its runs.
struct TargetHint {
  std::string Callee;
  int Site = 0, Share = 0;
};

/// A 0 leaves the choice to LLVM.
struct LoopHint {
  int Loop = 0, Unroll = 0, Width = 0, Interleave = 0;
};

/// What a request says about one function of a program, from before the optimiser on.
struct SourceAdvice {
  std::string File, Name, Hash;
  std::vector<uint64_t> Counts;
  std::vector<CallHint> Calls;
  std::vector<TargetHint> Targets;
  std::vector<LoopHint> Loops;
  std::vector<std::string> Skip;
  int VectorBits = 0, AlignLoops = 0;
  Advice BackEnd;
  std::string Optimized; // the hash of the code that the range hints are for
};

/// Those of clang's flags that leave no mark in the IR.
struct ClangFlags {
  int Level = 3;
  bool Unroll = true, Vectorize = true, SLP = true, PIC = true;
  bool FunctionSections = false, DataSections = false, Addrsig = false, CallSites = false;
};

struct Request {
  std::string Op;
  std::string Triple, CPU, Features, Core, RangesOf;
  std::string IR;
  std::vector<std::string> Exports;
  bool InOrder = false;
  std::vector<std::string> Linked, Modules, Paths;
  std::map<std::string, Advice> Functions;
  std::vector<std::string> Ask;
  std::string Allocator = "greedy";
  bool Advisor = true;
  bool Dialogue = false;
  bool Verify = false;
  bool Assembly = false;
  bool Sections = false;
  ClangFlags Flags;
  bool Optimize = false, Quick = false, AlignBranches = false;
  std::map<std::string, std::string> Options;
  std::vector<SourceAdvice> Sources;
  uint64_t HotCount = 0;
  std::optional<uint64_t> CountFrom;
  std::optional<std::vector<std::string>> Only;

  const Advice &adviceFor(llvm::StringRef Function) const;
  bool asks(llvm::StringRef Pass) const { return llvm::is_contained(Ask, Pass); }
};

/// The client's turn in a dialogue: exactly one of `Try` and `Use`.
struct Answer {
  std::optional<Advice> Try, Use;
  std::vector<std::string> Ask;
};

/// One report for each function, by name.
using Reports = std::map<std::string, llvm::json::Object>;

/// Ends this request with an error. Each request has a process of its own, so nothing else stops.
[[noreturn]] void fail(const llvm::Twine &Message);

/// Fails unless `Name` is among the `Known` ones of its `Kind`, and then lists them.
void requireKnown(llvm::StringRef Kind, llvm::StringRef Name,
                  llvm::ArrayRef<llvm::StringRef> Known);

void send(llvm::json::Object Message);

/// The next line of input, or nothing if it is over the limit.
std::optional<llvm::StringRef> receiveLine();

std::string decoded(llvm::StringRef Base64);

Request parseRequest(llvm::StringRef Line);
Answer receiveAnswer();

} // namespace rlens
