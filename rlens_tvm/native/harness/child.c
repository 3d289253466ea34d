/* The process that runs a request. */
#include "modes.h"

#include <dlfcn.h>
#include <libgen.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#define MOST_REQUESTS 500 /* each may load two kernels, which stay */

static kernel load_kernel(const kernel_spec *spec) {
  rlens_shuffle_addresses();
  void *library = dlopen(spec->library, RTLD_NOW | RTLD_LOCAL);
  if (!library)
    _exit(NOT_LOADED);
  kernel k = {(rlens_entry)dlsym(library, spec->pack), (rlens_entry)dlsym(library, spec->run)};
  if (!k.pack || !k.run)
    _exit(NOT_LOADED);
  return k;
}

/* A user's function may call exit(), which must not run the server's own handlers. */
static void exited(void *unused) { _exit(EXITED); }
int __cxa_atexit(void (*handler)(void *), void *argument, void *library);

static void run(const request *r, FILE *reply) {
  if (r->mode == PROBE)
    rlens_probe(reply);
  else if (r->mode == PROGRAM)
    rlens_run_program(r, reply);
  else if (r->mode == CHECK)
    rlens_check(r, load_kernel(&r->kernels[0]), reply);
  else
    rlens_time(r, (kernel[]){load_kernel(&r->kernels[0]), load_kernel(&r->kernels[1])}, reply);
}

static void receive_all(int socket, void *into, size_t size) {
  for (ssize_t count; size; into = (char *)into + count, size -= count)
    if ((count = recv(socket, into, size, MSG_WAITALL)) <= 0)
      _exit(BAD_REQUEST);
}

void rlens_answer(request *r, int descriptor) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
  for (int number = 1; number < 32; number++) /* the server's handlers would print backtraces */
    signal(number, SIG_DFL);
  __cxa_atexit(exited, NULL, NULL);
  static const char here = 0; /* kernels are uploaded to the harness's own folder */
  Dl_info harness;
  if (!dladdr(&here, &harness) || chdir(dirname(strdup(harness.dli_fname))) != 0)
    _exit(BAD_REQUEST);

  FILE *reply = rlens_need(fdopen(descriptor, "w"));
  if (r->on_gpu)
    rlens_gpu_open();
  run(r, reply);
  for (int served = 1; r->on_gpu && served < MOST_REQUESTS; served++) {
    size_t size;
    rlens_gpu_tidy();
    fputc(0, reply);
    fflush(reply);
    receive_all(descriptor, &size, sizeof size);
    receive_all(descriptor, r = rlens_need(realloc(r, size)), size);
    run(r, reply);
  }
  _exit(fclose(reply) == 0 ? 0 : BAD_REQUEST);
}
