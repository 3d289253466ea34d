/* Brings one of MetaSchedule's candidates under the kernel contract, so that the harness can time
 * it. interop/runner.py defines `described` first. The harness's threads serve as TVM's pool. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#define COUNT (int)(sizeof described / sizeof *described)
#define MOST_BLOCKS 64

tvm_function __tvm_ffi_main;

static struct {
  tvm_task *task; /* null ends the call */
  void *argument;
  tvm_team team;
  atomic_int turn, busy;
} work;

static int share(tvm_task *task, void *argument, int unused) {
  work.task = task, work.argument = argument, work.busy = work.team.tasks - 1;
  work.turn++;
  int failed = task ? task(0, &work.team, argument) : 0;
  while (work.busy)
    sched_yield();
  return failed;
}

/* Blocks are kept for the next call, as in TVM's own pool. */
static _Thread_local struct {
  void *memory;
  uint64_t bytes, is_taken;
} blocks[MOST_BLOCKS];

static void *take(int device, int id, uint64_t bytes, int code, int bits) {
  for (__auto_type b = blocks; b < blocks + MOST_BLOCKS; b++) {
    if (!b->memory)
      b->memory = aligned_alloc(64, b->bytes = (bytes + 63) / 64 * 64);
    if (!b->is_taken && b->bytes >= bytes)
      return b->is_taken = 1, b->memory;
  }
  return NULL;
}

static int give_back(int device, int id, void *memory) {
  for (__auto_type b = blocks; b < blocks + MOST_BLOCKS && b->memory; b++)
    b->is_taken &= b->memory != memory;
  return 0;
}

void *__TVMBackendParallelLaunch = share, *__TVMBackendAllocWorkspace = take,
     *__TVMBackendFreeWorkspace = give_back;

#define EXPORTED __attribute__((visibility("default")))
EXPORTED void pack(void) {}

EXPORTED void run(void *const *tensors, void *packed, void *scratch, int64_t thread,
                  int64_t threads) {
  static _Thread_local int seen;
  for (int goes_on = thread; goes_on; work.busy--) {
    while (work.turn == seen)
      sched_yield();
    seen++;
    if ((goes_on = work.task != NULL))
      work.task(thread, &work.team, work.argument);
  }
  if (thread)
    return;
  tvm_value args[COUNT], result = {0};
  for (int n = 0; n < COUNT; n++) {
    described[n].data = tensors[n];
    args[n] = (tvm_value){TVM_TENSOR_POINTER, .text = (const char *)(described + n)};
  }
  work.team.tasks = threads;
  if (__tvm_ffi_main(NULL, args, COUNT, &result))
    exit(1);
  share(NULL, NULL, 0);
}
