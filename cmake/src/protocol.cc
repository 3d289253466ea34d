#include "protocol.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Base64.h"
#include "llvm/Support/FormatVariadic.h"

#include <iostream>
#include <limits>
#include <unistd.h>

using namespace llvm;

namespace rlens {

void fail(const Twine &Message) {
  errs() << Message << '\n';
  _exit(1);
}

void send(json::Object Message) {
  outs() << json::Value(std::move(Message)) << '\n';
  outs().flush();
}

std::optional<StringRef> receiveLine() {
  static std::unique_ptr<char[]> Line(new char[MaxRequestBytes + 1]);
  if (std::cin.getline(Line.get(), MaxRequestBytes + 1) || std::cin.eof())
    return Line.get();
  std::cin.clear();
  std::cin.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  return std::nullopt;
}

std::string decoded(StringRef Base64) {
  std::vector<char> Bytes;
  if (Error Problem = decodeBase64(Base64, Bytes))
    fail("ir is not base64: " + toString(std::move(Problem)));
  return std::string(Bytes.begin(), Bytes.end());
}

const Advice &Request::adviceFor(StringRef Function) const {
  static const Advice None;
  auto Found = Functions.find(Function.str());
  return Found == Functions.end() ? None : Found->second;
}

static void requireKnown(StringRef Kind, StringRef Name, ArrayRef<StringRef> Known) {
  if (!is_contained(Known, Name))
    fail("unknown " + Kind + " " + Name + "; known: " + join(Known, ", "));
}

/// A misspelt field would otherwise be ignored, and its advice silently lost.
static void requireFields(const json::Value &Value, ArrayRef<StringRef> Known) {
  if (const json::Object *Fields = Value.getAsObject())
    for (const auto &Field : *Fields)
      requireKnown("field", Field.first, Known);
}

static void requireRange(StringRef Field, double Value, double Low, double High) {
  if (!(Value >= Low && Value <= High))
    fail(formatv("{0} must be from {1} to {2}", Field, json::Value(Low), json::Value(High)));
}

static bool fromJSON(const json::Value &Value, RangeHint &Hint, json::Path Path) {
  requireFields(Value, {"live_range", "weight_scale", "priority", "prefer", "evict"});
  json::ObjectMapper Fields(Value, Path);
  if (!Fields || !Fields.map("live_range", Hint.Range) ||
      !Fields.mapOptional("weight_scale", Hint.WeightScale) ||
      !Fields.mapOptional("priority", Hint.Priority) ||
      !Fields.mapOptional("prefer", Hint.Prefer) || !Fields.map("evict", Hint.Evict))
    return false;
  requireRange("weight_scale", Hint.WeightScale, 0x1p-20, 0x1p20);
  requireRange("priority", Hint.Priority, -127, 127);
  requireRange("evict", Hint.Evict.value_or(0), -32, 32);
  return true;
}

static bool fromJSON(const json::Value &Value, UnrollHint &Hint, json::Path Path) {
  requireFields(Value, {"loop", "count"});
  json::ObjectMapper Fields(Value, Path);
  if (!Fields || !Fields.map("loop", Hint.Loop) || !Fields.map("count", Hint.Count))
    return false;
  requireRange("count", Hint.Count, 1, 16);
  return true;
}

static bool fromJSON(const json::Value &Value, Advice &A, json::Path Path) {
  requireFields(Value, {"switches", RegAllocPass, UnrollPass});
  json::ObjectMapper Fields(Value, Path);
  return Fields && Fields.mapOptional("switches", A.Switches) &&
         Fields.mapOptional(RegAllocPass, A.RegAlloc) && Fields.mapOptional(UnrollPass, A.Unroll);
}

static void requirePowerOfTwo(StringRef Field, int Value, int Low, int High) {
  if (Value && (Value < Low || Value > High || !isPowerOf2_32(Value)))
    fail(formatv("{0} must be a power of two from {1} to {2}", Field, Low, High));
}

static bool fromJSON(const json::Value &Value, CallHint &Hint, json::Path Path) {
  requireFields(Value, {"callee", "site", "inline"});
  json::ObjectMapper Fields(Value, Path);
  return Fields && Fields.map("callee", Hint.Callee) && Fields.map("site", Hint.Site) &&
         Fields.map("inline", Hint.Inline);
}

static bool fromJSON(const json::Value &Value, LoopHint &Hint, json::Path Path) {
  requireFields(Value, {"loop", "unroll", "width", "interleave"});
  json::ObjectMapper Fields(Value, Path);
  if (!Fields || !Fields.map("loop", Hint.Loop) || !Fields.mapOptional("unroll", Hint.Unroll) ||
      !Fields.mapOptional("width", Hint.Width) ||
      !Fields.mapOptional("interleave", Hint.Interleave))
    return false;
  requireRange("unroll", Hint.Unroll, 0, 64);
  requirePowerOfTwo("width", Hint.Width, 1, 64);
  requirePowerOfTwo("interleave", Hint.Interleave, 1, 16);
  return true;
}

static bool fromJSON(const json::Value &Value, SourceAdvice &A, json::Path Path) {
  requireFields(Value, {"name", "hash", "counts", "calls", "loops", "skip", "vector_bits",
                        "align_loops", "switches", RegAllocPass, "optimized"});
  json::ObjectMapper Fields(Value, Path);
  if (!Fields || !Fields.map("name", A.Name) || !Fields.map("hash", A.Hash) ||
      !Fields.mapOptional("counts", A.Counts) || !Fields.mapOptional("calls", A.Calls) ||
      !Fields.mapOptional("loops", A.Loops) || !Fields.mapOptional("skip", A.Skip) ||
      !Fields.mapOptional("vector_bits", A.VectorBits) ||
      !Fields.mapOptional("align_loops", A.AlignLoops) ||
      !Fields.mapOptional("switches", A.BackEnd.Switches) ||
      !Fields.mapOptional(RegAllocPass, A.BackEnd.RegAlloc) ||
      !Fields.mapOptional("optimized", A.Optimized))
    return false;
  for (const std::string &Pass : A.Skip)
    requireKnown("pass", Pass, SmallVector<StringRef>(make_first_range(SkippablePasses)));
  requirePowerOfTwo("vector_bits", A.VectorBits, 128, 512);
  requirePowerOfTwo("align_loops", A.AlignLoops, 16, 64);
  return true;
}

static bool fromJSON(const json::Value &Value, ClangFlags &F, json::Path Path) {
  requireFields(Value, {"level", "unroll", "vectorize", "slp", "pic", "function_sections",
                        "data_sections", "addrsig", "call_sites"});
  json::ObjectMapper Fields(Value, Path);
  if (!Fields || !Fields.mapOptional("level", F.Level))
    return false;
  requireRange("level", F.Level, 1, 3);
  return Fields.mapOptional("unroll", F.Unroll) && Fields.mapOptional("vectorize", F.Vectorize) &&
         Fields.mapOptional("slp", F.SLP) && Fields.mapOptional("pic", F.PIC) &&
         Fields.mapOptional("function_sections", F.FunctionSections) &&
         Fields.mapOptional("data_sections", F.DataSections) &&
         Fields.mapOptional("addrsig", F.Addrsig) && Fields.mapOptional("call_sites", F.CallSites);
}

static bool fromJSON(const json::Value &Value, Request &R, json::Path Path) {
  json::ObjectMapper Fields(Value, Path);
  int Version = 0;
  if (!Fields || !Fields.map("protocol", Version))
    return false;
  if (Version != ProtocolVersion)
    fail("the request is in protocol " + Twine(Version) + " but this rlens-llc speaks " +
         Twine(ProtocolVersion) + "; reinstall rlens_tvm to rebuild it");
  requireFields(Value,
                {"protocol", "op", "triple", "cpu", "features", "ir", "exports", "functions", "ask",
                 "dialogue", "allocator", "advisor", "verify", "assembly", "sections",
                 "bitcode", "flags", "optimize", "quick", "align_branches", "sources", "hot_count",
                 "count_from", "only", "options", "core"});
  std::optional<std::string> Encoded;
  if (!Fields.mapOptional("ir", R.IR) || !Fields.map("bitcode", Encoded))
    return false;
  if (Encoded)
    R.IR = decoded(*Encoded);
  return Fields.map("op", R.Op) && Fields.map("triple", R.Triple) && Fields.map("cpu", R.CPU) &&
         Fields.mapOptional("features", R.Features) && Fields.mapOptional("core", R.Core) &&
         Fields.mapOptional("options", R.Options) &&
         Fields.mapOptional("exports", R.Exports) && Fields.mapOptional("functions", R.Functions) &&
         Fields.mapOptional("ask", R.Ask) && Fields.mapOptional("dialogue", R.Dialogue) &&
         Fields.mapOptional("allocator", R.Allocator) && Fields.mapOptional("advisor", R.Advisor) &&
         Fields.mapOptional("verify", R.Verify) && Fields.mapOptional("assembly", R.Assembly) &&
         Fields.mapOptional("sections", R.Sections) && Fields.mapOptional("flags", R.Flags) &&
         Fields.mapOptional("optimize", R.Optimize) && Fields.mapOptional("quick", R.Quick) &&
         Fields.mapOptional("align_branches", R.AlignBranches) &&
         Fields.mapOptional("sources", R.Sources) && Fields.mapOptional("hot_count", R.HotCount) &&
         Fields.map("count_from", R.CountFrom) && Fields.map("only", R.Only);
}

static bool fromJSON(const json::Value &Value, Answer &A, json::Path Path) {
  requireFields(Value, {"try", "use", "ask"});
  json::ObjectMapper Fields(Value, Path);
  return Fields && Fields.map("try", A.Try) && Fields.map("use", A.Use) &&
         Fields.mapOptional("ask", A.Ask);
}

Answer receiveAnswer() {
  Expected<Answer> Parsed = json::parse<Answer>(receiveLine().value_or(""), "answer");
  if (!Parsed)
    fail("malformed answer: " + toString(Parsed.takeError()));
  if (Parsed->Try.has_value() == Parsed->Use.has_value())
    fail("an answer has either try or use");
  if (!(Parsed->Try ? Parsed->Try : Parsed->Use)->Unroll.empty())
    fail("the unroller has run before any question is put, so its advice goes in the request");
  return std::move(*Parsed);
}

Request parseRequest(StringRef Line) {
  Expected<Request> Parsed = json::parse<Request>(Line, "request");
  if (!Parsed)
    fail("malformed request: " + toString(Parsed.takeError()));
  for (const std::string &Pass : Parsed->Ask)
    requireKnown("pass", Pass,
                 {RegAllocPass, UnrollPass, ListingPassName, SourcesName, BitcodeName});
  if ((Parsed->Quick || Parsed->CountFrom || Parsed->HotCount || !Parsed->Sources.empty()) &&
      !(Parsed->Optimize && Parsed->Advisor))
    fail("sources, hot_count, count_from and quick need optimize and the advisor");
  requireKnown("allocator", Parsed->Allocator, {"greedy", "basic", "pbqp"});
  return std::move(*Parsed);
}

} // namespace rlens
