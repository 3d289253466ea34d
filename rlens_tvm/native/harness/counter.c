#include "harness.h"

#include <linux/perf_event.h>
#include <sys/syscall.h>

static int open_here(void) {
  struct perf_event_attr event = {.type = PERF_TYPE_HARDWARE,
                                  .size = sizeof event,
                                  .config = PERF_COUNT_HW_CPU_CYCLES,
                                  .pinned = 1,
                                  .exclude_kernel = 1,
                                  .exclude_hv = 1};
  int counter = syscall(SYS_perf_event_open, &event, 0, -1, -1, 0);
  if (counter < 0)
    return -1;
  /* Some hypervisors open the counter and leave it at zero. */
  for (volatile int i = 0; i < 10000; i++)
    ;
  uint64_t cycles = 0;
  if (read(counter, &cycles, sizeof cycles) == sizeof cycles && cycles > 0)
    return counter;
  close(counter);
  return -1;
}

int rlens_open_cycle_counter(void) {
  /* A hybrid CPU counts on one kind of core, so a move in mid-sample would lose cycles unseen. */
  cpu_set_t allowed, here;
  CPU_ZERO(&here);
  CPU_SET(sched_getcpu(), &here);
  if (sched_getaffinity(0, sizeof allowed, &allowed) || sched_setaffinity(0, sizeof here, &here))
    return -1;
  int counter = open_here();
  if (counter < 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
  return counter;
}
