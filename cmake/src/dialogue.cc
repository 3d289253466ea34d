#include "passes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace llvm;

namespace rlens {

// In a forked copy, the function that it tries advice on. It may meet others too, since a pass over
// the whole module, such as AArch64's outliner, comes between every question and every report.
static const Function *Tried = nullptr;

void consult(Function &F, Request &R) {
  if (Tried) // no code is made for a function with this linkage
    return F.setLinkage(GlobalValue::AvailableExternallyLinkage);
  std::string Name = F.getName().str();
  send(json::Object{{"question", Name}, {"instructions", F.getInstructionCount()}});
  while (true) {
    Answer Given = receiveAnswer();
    R.Functions[Name] = Given.Try ? *Given.Try : *Given.Use;
    if (!Given.Try)
      return;
    pid_t Copy = fork();
    if (Copy == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      Tried = &F;
      R.Ask = Given.Ask;
      return;
    }
    int Status = 1;
    if (Copy < 0 || waitpid(Copy, &Status, 0) < 0 || Status != 0)
      send(json::Object{{"report", nullptr}});
  }
}

void endTryOut(const Function &F, json::Object &Report) {
  if (&F != Tried)
    return;
  send(json::Object{{"report", std::move(Report)}});
  _exit(0);
}

} // namespace rlens
