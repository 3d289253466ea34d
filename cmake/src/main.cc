// rlens-llc: one JSON request a line on stdin, one JSON reply a line on stdout.
//
// Every request runs in a forked child. LLVM's options are global and it aborts on input that it
// dislikes, so this is what keeps one request from changing or ending the next.
#include "operations.h"

#include "llvm/Config/llvm-config.h"
#include "llvm/Support/FormatVariadic.h"

#include <csignal>
#include <cstring>
#include <iostream>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace llvm;

namespace rlens {

static void sendError(StringRef Message) {
  send(json::Object{{"error", json::fixUTF8(Message.trim().take_back(4000))}});
}

static json::Object answer(const Request &R) {
  if (R.Op == "describe")
    return describe(R);
  if (R.Op == "read")
    return readModule(R);
  if (R.Op == "optimize")
    return optimize(R);
  if (R.Op == "link")
    return link(R);
  if (R.Op == "split")
    return splitModule(R);
  if (R.Op == "compile")
    return compile(R);
  fail("unknown op " + R.Op + "; known: describe, read, optimize, link, split, compile");
}

/// Reads a child's pipe to its end. Exits if the client goes away first, taking the child along.
static std::string drain(int Pipe) {
  std::string Text;
  char Chunk[4096];
  pollfd Watched[] = {{Pipe, POLLIN, 0}, {STDOUT_FILENO, 0, 0}};
  while (true) {
    if (poll(Watched, 2, -1) < 0)
      continue;
    if (Watched[1].revents)
      _exit(1);
    ssize_t Count = read(Pipe, Chunk, sizeof Chunk);
    if (Count <= 0)
      return Text;
    Text.append(Chunk, Count);
  }
}

static void serve(StringRef Line) {
  int Diagnostics[2];
  if (pipe(Diagnostics) != 0)
    fail(Twine("pipe: ") + strerror(errno));
  pid_t Child = fork();
  if (Child < 0)
    fail(Twine("fork: ") + strerror(errno));
  if (Child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(Diagnostics[1], STDERR_FILENO);
    send(answer(parseRequest(Line)));
    _exit(0);
  }
  close(Diagnostics[1]);
  std::string Said = drain(Diagnostics[0]);
  close(Diagnostics[0]);
  int Status = 0;
  waitpid(Child, &Status, 0);
  if (WIFSIGNALED(Status))
    sendError(formatv("{0}LLVM crashed: {1}", Said, strsignal(WTERMSIG(Status))).str());
  else if (Status != 0)
    sendError(Said);
}

} // namespace rlens

int main(int argc, char **) {
  using namespace rlens;
  if (argc > 1) {
    outs() << "rlens-llc (LLVM " LLVM_VERSION_STRING ", protocol " << ProtocolVersion
           << ") takes no arguments: it reads one JSON request a line. See docs/rlens-llc.md.\n";
    return 2;
  }
  initializeBackends();
  std::ios::sync_with_stdio(false);
  send(json::Object{{"protocol", ProtocolVersion}, {"llvm", LLVM_VERSION_STRING}});
  while (std::cin.peek() != EOF) {
    if (std::optional<StringRef> Line = receiveLine())
      serve(*Line);
    else
      sendError(formatv("the request is over the limit of {0} MiB", MaxRequestBytes >> 20).str());
  }
}
