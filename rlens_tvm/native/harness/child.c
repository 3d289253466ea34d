/* The process that runs a request. */
#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_REQUESTS 500 /* each may load two kernels, which stay */

void *rlens_need(void *memory) {
  if (!memory)
    _exit(NO_MEMORY);
  return memory;
}

static uint32_t scramble(uint32_t h) {
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

static uint64_t stressed(const tensor_spec *t, int64_t i, uint64_t bits) {
  int width = 8 * t->element_bytes;
  uint64_t twice = 1ull << t->mantissa_bits, bias = (1ull << (width - t->mantissa_bits - 2)) - 1;
  uint64_t reach = bias - 5 < 20 ? bias - 5 : 20;
  if (t->stress == LARGE_MEAN)
    return (bias + 2) * twice + bits % (twice / 16);
  if (t->stress == MIXED_SCALES)
    return bits - i / (t->period / 8 + 1) * 13 % reach * twice;
  if (i % t->period != t->period * 2 / 5)
    return bits;
  return t->stress == NANS ? (1ull << (width - 1)) - 1 : bits + reach * twice;
}

/* The counter-based generator of ops/reference.py: a random sign and a magnitude in [1/16, 1). */
void rlens_fill_input(const request *r, int index, void *data) {
  const tensor_spec *t = &r->tensors[index];
  if (t->given) {
    memcpy(data, (const char *)r + t->given, size_of(t));
    return;
  }
  uint32_t stream = ((uint32_t)r->seed * MAX_TENSORS + index) * 0x9e3779b9u;
  int width = 8 * t->element_bytes, mantissa = t->mantissa_bits;
  uint64_t sixteenth = mantissa ? ((1ull << (width - mantissa - 2)) - 5) << mantissa : 0;
  for (int64_t i = 0; i < t->elements; i++) {
    uint32_t h = scramble((uint32_t)i + stream);
    uint64_t bits = (uint64_t)(width > 32 ? scramble(h) : h) << 32 | h;
    if (mantissa)
      bits = bits >> 63 << (width - 1) | (sixteenth + (bits & ((4ull << mantissa) - 1)));
    else if (t->below)
      bits %= t->below;
    if (t->stress)
      bits = stressed(t, i, bits);
    if (width == 32) /* a copy of a size that is not known here is a slow call */
      memcpy((char *)data + 4 * i, &bits, 4);
    else if (width == 16)
      memcpy((char *)data + 2 * i, &bits, 2);
    else
      memcpy((char *)data + i * t->element_bytes, &bits, t->element_bytes);
  }
}

unsigned rlens_shuffle_addresses(void) {
  static uint32_t state;
  state += (uint32_t)(uint64_t)(rlens_now() * 1e9) + getpid();
  /* Of every size, so that they fill the holes between the server's own mappings too. */
  for (int bits = 9; bits >= 0; bits--) {
    size_t pages = 1 + (state = scramble(state + 1)) % (1u << bits);
    mmap(NULL, pages * sysconf(_SC_PAGESIZE), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  return scramble(state);
}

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
