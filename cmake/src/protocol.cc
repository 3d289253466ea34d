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

void requireKnown(StringRef Kind, StringRef Name, ArrayRef<StringRef> Known) {
  if (!is_contained(Known, Name))
    fail("unknown " + Kind + " " + Name + "; known: " + join(Known, ", "));
}

/// A field of a message, and the variable that takes its value.
template <typename T> struct Field {
  StringLiteral Name;
  T &Into;
  bool IsRequired;
};
template <typename T> static Field<T> need(StringLiteral Name, T &Into) {
  return {Name, Into, true};
}
template <typename T> static Field<T> may(StringLiteral Name, T &Into) {
  return {Name, Into, false};
}

template <typename... T>
static bool readFields(const json::Value &Value, json::Path Path, Field<T>... Known) {
  json::ObjectMapper From(Value, Path);
  if (!From)
    return false;
  // A misspelt field would otherwise be ignored, and its advice silently lost.
  for (const auto &Given : *Value.getAsObject())
    requireKnown("field", Given.first, {Known.Name...});
  auto Read = [&](auto F) {
    return F.IsRequired ? From.map(F.Name, F.Into) : From.mapOptional(F.Name, F.Into);
  };
  return (Read(Known) && ...);
}

static bool requireRange(StringRef Name, double Value, double Low, double High) {
  if (!(Value >= Low && Value <= High))
    fail(formatv("{0} must be from {1} to {2}", Name, json::Value(Low), json::Value(High)));
  return true;
}

static bool requirePowerOfTwo(StringRef Name, int Value, int Low, int High) {
  if (Value && (Value < Low || Value > High || !isPowerOf2_32(Value)))
    fail(formatv("{0} must be a power of two from {1} to {2}", Name, Low, High));
  return true;
}

static bool fromJSON(const json::Value &Value, RangeHint &Hint, json::Path Path) {
  return readFields(Value, Path, need("live_range", Hint.Range),
                    may("weight_scale", Hint.WeightScale), may("priority", Hint.Priority),
                    may("prefer", Hint.Prefer), may("evict", Hint.Evict)) &&
         requireRange("weight_scale", Hint.WeightScale, 0x1p-20, 0x1p20) &&
         requireRange("priority", Hint.Priority, -127, 127) &&
         requireRange("evict", Hint.Evict.value_or(0), -32, 32);
}

static bool fromJSON(const json::Value &Value, UnrollHint &Hint, json::Path Path) {
  return readFields(Value, Path, need("loop", Hint.Loop), need("count", Hint.Count)) &&
         requireRange("count", Hint.Count, 1, 16);
}

static bool fromJSON(const json::Value &Value, Advice &A, json::Path Path) {
  return readFields(Value, Path, may("switches", A.Switches), may(RegAllocPass, A.RegAlloc),
                    may(UnrollPass, A.Unroll));
}

static bool fromJSON(const json::Value &Value, CallHint &Hint, json::Path Path) {
  return readFields(Value, Path, need("callee", Hint.Callee), need("site", Hint.Site),
                    need("inline", Hint.Inline));
}

static bool fromJSON(const json::Value &Value, TargetHint &Hint, json::Path Path) {
  return readFields(Value, Path, need("callee", Hint.Callee), need("site", Hint.Site),
                    need("share", Hint.Share)) &&
         requireRange("share", Hint.Share, 1, 100);
}

static bool fromJSON(const json::Value &Value, LoopHint &Hint, json::Path Path) {
  return readFields(Value, Path, need("loop", Hint.Loop), may("unroll", Hint.Unroll),
                    may("width", Hint.Width), may("interleave", Hint.Interleave)) &&
         requireRange("unroll", Hint.Unroll, 0, 64) &&
         requirePowerOfTwo("width", Hint.Width, 1, 64) &&
         requirePowerOfTwo("interleave", Hint.Interleave, 1, 16);
}

static bool fromJSON(const json::Value &Value, SourceAdvice &A, json::Path Path) {
  if (!readFields(Value, Path, need("name", A.Name), need("hash", A.Hash), may("counts", A.Counts),
                  may("file", A.File), may("targets", A.Targets), may("calls", A.Calls),
                  may("loops", A.Loops), may("skip", A.Skip), may("vector_bits", A.VectorBits),
                  may("align_loops", A.AlignLoops), may("switches", A.BackEnd.Switches),
                  may(RegAllocPass, A.BackEnd.RegAlloc), may("optimized", A.Optimized)))
    return false;
  for (const std::string &Pass : A.Skip)
    requireKnown("pass", Pass, SmallVector<StringRef>(make_first_range(SkippablePasses)));
  return requirePowerOfTwo("vector_bits", A.VectorBits, 128, 512) &&
         requirePowerOfTwo("align_loops", A.AlignLoops, 16, 64);
}

static bool fromJSON(const json::Value &Value, ClangFlags &F, json::Path Path) {
  return readFields(Value, Path, may("level", F.Level), may("unroll", F.Unroll),
                    may("vectorize", F.Vectorize), may("slp", F.SLP), may("pic", F.PIC),
                    may("function_sections", F.FunctionSections),
                    may("data_sections", F.DataSections), may("addrsig", F.Addrsig),
                    may("call_sites", F.CallSites)) &&
         requireRange("level", F.Level, 1, 3);
}

static bool fromJSON(const json::Value &Value, Request &R, json::Path Path) {
  // Another protocol may have other fields, so its number is read first.
  int Version = 0;
  if (json::ObjectMapper From(Value, Path); !From || !From.map("protocol", Version))
    return false;
  if (Version != ProtocolVersion)
    fail("the request is in protocol " + Twine(Version) + " but this rlens-llc speaks " +
         Twine(ProtocolVersion) + "; reinstall rlens_tvm to rebuild it");
  std::optional<std::string> Encoded;
  if (!readFields(Value, Path, may("protocol", Version), need("op", R.Op), need("triple", R.Triple),
                  need("cpu", R.CPU), may("features", R.Features), may("ir", R.IR),
                  may("exports", R.Exports), may("in_order", R.InOrder), may("linked", R.Linked),
                  may("functions", R.Functions), may("ask", R.Ask), may("dialogue", R.Dialogue),
                  may("allocator", R.Allocator), may("advisor", R.Advisor), may("verify", R.Verify),
                  may("assembly", R.Assembly), may("sections", R.Sections), may("bitcode", Encoded),
                  may("flags", R.Flags), may("optimize", R.Optimize), may("quick", R.Quick),
                  may("align_branches", R.AlignBranches), may("sources", R.Sources),
                  may("hot_count", R.HotCount), may("count_from", R.CountFrom), may("only", R.Only),
                  may("options", R.Options), may("core", R.Core), may("paths", R.Paths),
                  may("ranges_of", R.RangesOf), may("modules", R.Modules)))
    return false;
  if (Encoded)
    R.IR = decoded(*Encoded);
  return true;
}

static bool fromJSON(const json::Value &Value, Answer &A, json::Path Path) {
  return readFields(Value, Path, may("try", A.Try), may("use", A.Use), may("ask", A.Ask));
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
  if (!Parsed->Modules.empty() && (!Parsed->IR.empty() || Parsed->Dialogue || Parsed->Optimize))
    fail("modules cannot go with ir, bitcode, dialogue or optimize");
  requireKnown("allocator", Parsed->Allocator, {"greedy", "basic", "pbqp"});
  return std::move(*Parsed);
}

} // namespace rlens
