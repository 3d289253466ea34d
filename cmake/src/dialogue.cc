#include "passes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace llvm;

namespace rlens {

static bool TryingOut = false;

void consult(const Function &F, Request &R) {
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
      TryingOut = true;
      R.Ask = Given.Ask;
      return;
    }
    int Status = 1;
    if (Copy < 0 || waitpid(Copy, &Status, 0) < 0 || Status != 0)
      send(json::Object{{"report", nullptr}});
  }
}

void endTryOut(json::Object &Report) {
  if (!TryingOut)
    return;
  send(json::Object{{"report", std::move(Report)}});
  _exit(0);
}

} // namespace rlens
