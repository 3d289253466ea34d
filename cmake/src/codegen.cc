#include "operations.h"
#include "passes.h"
#include "program.h"

#include "llvm/Analysis/RuntimeLibcallInfo.h"
#include "llvm/Analysis/TargetLibraryInfo.h"
#include "llvm/Bitcode/BitcodeWriter.h"
#include "llvm/CodeGen/MachineModuleInfo.h"
#include "llvm/CodeGen/Passes.h"
#include "llvm/CodeGen/RegAllocRegistry.h"
#include "llvm/CodeGen/StackProtector.h"
#include "llvm/CodeGen/TargetPassConfig.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Verifier.h"
#include "llvm/IRReader/IRReader.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/Base64.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"

using namespace llvm;

namespace rlens {
namespace {

const Target &findTarget(const Request &R) {
  std::string Error;
  const Target *Found = TargetRegistry::lookupTarget(Triple(R.Triple), Error);
  if (!Found)
    fail("this rlens-llc has no back end for " + R.Triple +
         "; see RLENS_BACKENDS in cmake/config.cmake");
  return *Found;
}

/// Notes that LLVM has something to say of the source, which only clang can put in its own words.
struct WarningWatch final : DiagnosticHandler {
  WarningWatch(const Request &R, json::Object &Reply) : R(R), Reply(Reply) {}

  bool handleDiagnostics(const DiagnosticInfo &Said) override {
    bool AdviceNotTaken = Said.getKind() == DK_OptimizationFailure &&
                          any_of(R.Sources, [](auto &Given) { return !Given.Loops.empty(); });
    if (Said.getSeverity() == DS_Warning && !AdviceNotTaken)
      Reply["warned"] = true;
    return Said.getSeverity() != DS_Error;
  }

  const Request &R;
  json::Object &Reply;
};

/// TargetMachine::addPassesToEmitFile, with our passes among its own.
bool addAdvisedPasses(legacy::PassManager &Passes, TargetMachine &Machine, LLVMContext &Context,
                      Request &R, Reports &Out, raw_pwrite_stream &Stream, CodeGenFileType Kind) {
  Passes.add(createAdvisorPass(R, Out));
  auto *ModuleInfo = new MachineModuleInfoWrapperPass(&Machine);
  TargetPassConfig *Config = Machine.createPassConfig(Passes);
  Config->setDisableVerify(true);
  if (R.Dialogue || !R.Functions.empty()) {
    Config->insertPass(&StackProtector::ID, createSwitchPass(R, Context));
    Config->insertPass(&MachineSchedulerID, createEvictPass(R, Out));
  }
  Passes.add(Config);
  Passes.add(ModuleInfo);
  if (Config->addISelPasses())
    return true;
  Config->addMachinePasses();
  Config->setInitialized();
  Passes.add(createCensusPass(R, Out));
  if (R.asks(ListingPassName))
    Passes.add(createListingPass(R, Out));
  if (Machine.addAsmPrinter(Passes, Stream, nullptr, Kind, ModuleInfo->getMMI().getContext()))
    return true;
  Passes.add(createFreeMachineFunctionPass());
  return false;
}

} // namespace

#define RLENS_INITIALIZE(Name)                                                                     \
  LLVMInitialize##Name##TargetInfo();                                                              \
  LLVMInitialize##Name##Target();                                                                  \
  LLVMInitialize##Name##TargetMC();                                                                \
  LLVMInitialize##Name##AsmPrinter();                                                              \
  LLVMInitialize##Name##AsmParser()

void initializeBackends() {
#ifdef RLENS_WITH_X86
  RLENS_INITIALIZE(X86);
#endif
#ifdef RLENS_WITH_AArch64
  RLENS_INITIALIZE(AArch64);
#endif
}

std::unique_ptr<TargetMachine> createMachine(const Request &R) {
  TargetOptions Options;
  Options.MCOptions.AsmVerbose = true;
  // As llc and clang set them on Linux.
  Options.UseInitArray = true;
  Options.MCOptions.MCUseDwarfDirectory = MCTargetOptions::EnableDwarfDirectory;
  Options.FunctionSections = R.Sections || R.Flags.FunctionSections;
  Options.DataSections = R.Sections || R.Flags.DataSections;
  Options.EmitAddrsig = R.Flags.Addrsig;
  Options.EmitCallSiteInfo = R.Flags.CallSites;
  return std::unique_ptr<TargetMachine>(findTarget(R).createTargetMachine(
      Triple(R.Triple), R.CPU, R.Features, Options, R.Flags.PIC ? Reloc::PIC_ : Reloc::Static,
      std::nullopt, CodeGenOptLevel(R.Quick ? 0 : R.Flags.Level)));
}

std::unique_ptr<Module> parseModule(const Request &R, const TargetMachine &Machine,
                                    LLVMContext &Context, bool Verify) {
  SMDiagnostic Problem;
  std::unique_ptr<Module> Parsed = parseIR(MemoryBufferRef(R.IR, "ir"), Problem, Context);
  if (!Parsed)
    fail(Problem.getLineNo() > 0
             ? "line " + Twine(Problem.getLineNo()) + " of the IR: " + Problem.getMessage()
             : "the bitcode is damaged or cut short: " + Problem.getMessage());
  const Triple &Written = Parsed->getTargetTriple();
  bool Foreign = Written.getOS() != Triple::UnknownOS && !Written.isOSLinux();
  if (!Written.empty() && (Foreign || Written.getArch() != Machine.getTargetTriple().getArch()))
    fail("the IR is for " + Written.str() + ", not " + R.Triple);
  if (Verify && verifyModule(*Parsed, &errs()))
    fail("the IR is not valid");
  Parsed->setTargetTriple(Machine.getTargetTriple());
  Parsed->setDataLayout(Machine.createDataLayout());
  return Parsed;
}

std::string asBitcode(const Module &Source) {
  std::string Bytes;
  raw_string_ostream Stream(Bytes);
  // The order of a value's uses decides ties in the back end, and so the ranges' numbers.
  WriteBitcodeToFile(Source, Stream, /*ShouldPreserveUseListOrder=*/true);
  return encodeBase64(Bytes);
}

json::Object describe(const Request &R) {
  auto Subtarget = [&](StringRef CPU, StringRef Features) {
    return std::unique_ptr<MCSubtargetInfo>(
        findTarget(R).createMCSubtargetInfo(Triple(R.Triple), CPU, Features));
  };
  json::Array CPUs, Known, Enabled;
  auto Generic = Subtarget("", "");
  for (const SubtargetSubTypeKV &CPU : Generic->getAllProcessorDescriptions())
    CPUs.push_back(CPU.key());
  for (const SubtargetFeatureKV &Feature : Generic->getAllProcessorFeatures())
    Known.push_back(Feature.key());
  bool Valid = Generic->isCPUStringValid(R.CPU);
  if (Valid)
    for (const SubtargetFeatureKV *Feature :
         Subtarget(R.CPU, R.Features)->getEnabledProcessorFeatures())
      Enabled.push_back(Feature->key());
  return json::Object{{"valid", Valid},
                      {"cpus", std::move(CPUs)},
                      {"known_features", std::move(Known)},
                      {"features", std::move(Enabled)}};
}

static json::Object compileModule(Request &R, TargetMachine &Machine) {
  json::Object Reply;
  LLVMContext Context;
  Context.setDiagnosticHandler(std::make_unique<WarningWatch>(R, Reply));
  std::unique_ptr<Module> Source = parseModule(R, Machine, Context);
  setFileOptions(R);
  // LLVM would optimise for size what did not run, but that may run on the next input.
  if (R.HotCount || Source->getProfileSummary(/*IsCS=*/false))
    setOption("pgso", "false");
  if (R.Optimize)
    optimizeProgram(*Source, Machine, R, Reply);
  keepOnly(*Source, R);
  if (R.Verify && verifyModule(*Source, &errs()))
    fail("the optimised IR is not valid");
  if (R.asks(BitcodeName))
    Reply[BitcodeName] = asBitcode(*Source);
  if (!R.Advisor && (R.Dialogue || !R.Functions.empty()))
    fail("advice needs the advisor");
  for (const auto &[Name, Given] : R.Functions)
    if (const Function *F = Source->getFunction(Name); !F || F->isDeclaration())
      fail("the request names the function " + Name + ", which the IR does not define");
  Reports Out;
  adviseUnroller(*Source, Machine, R, Out);

  SmallString<0> Code;
  raw_svector_ostream Stream(Code);
  legacy::PassManager Passes;
  Passes.add(new TargetLibraryInfoWrapperPass(Machine.getTargetTriple()));
  Passes.add(new RuntimeLibraryInfoWrapper(Machine.getTargetTriple()));
  auto Kind = R.Assembly ? CodeGenFileType::AssemblyFile : CodeGenFileType::ObjectFile;
  if (R.Advisor && !R.Quick ? addAdvisedPasses(Passes, Machine, Context, R, Out, Stream, Kind)
                            : Machine.addPassesToEmitFile(Passes, Stream, nullptr, Kind))
    fail("LLVM cannot emit code for " + R.Triple);
  Passes.run(*Source);
  if (Context.getDiagHandlerPtr()->HasErrors)
    fail("code generation failed");

  json::Object Functions;
  for (auto &[Name, Report] : Out)
    Functions[Name] = std::move(Report);
  Reply["code"] = encodeBase64(Code);
  Reply["functions"] = std::move(Functions);
  return Reply;
}

json::Object compile(Request R) {
  if (R.Allocator != "greedy")
    RegisterRegAlloc::setDefault(
        R.Allocator == "basic" ? RegisterRegAlloc::FunctionPassCtor(createBasicRegisterAllocator)
                               : createDefaultPBQPRegisterAllocator);
  if (R.Verify) {
    setOption("verify-machineinstrs", "true");
    setOption("verify-regalloc", "true");
    setOption("verify-misched", "true");
  }
  if (R.AlignBranches && Triple(R.Triple).isX86())
    setOption("x86-branches-within-32B-boundaries", "true");

  std::unique_ptr<TargetMachine> Machine = createMachine(R);
  if (R.Modules.empty())
    return compileModule(R, *Machine);
  json::Array Replies;
  for (const std::string &Text : R.Modules) {
    R.IR = Text;
    Replies.push_back(compileModule(R, *Machine));
  }
  return json::Object{{"modules", std::move(Replies)}};
}

} // namespace rlens
