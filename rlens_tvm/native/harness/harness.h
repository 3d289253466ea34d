/* The measuring harness. It is uploaded to a device like a kernel and answers one request at a
 * time. farm/request.py writes the request in this layout, and farm/harness.py reads the reply.
 *
 * This header, gpu.h and modes.h name the C files in order. Each uses only those before it. */
#pragma once

#include "../runtime.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define MAX_TENSORS 16
#ifndef SYSFS
#define SYSFS "/sys"
#endif

#define GUARD_BYTES 4096
#define GUARD 0xfe /* as any float, a NaN or a huge number: reading it shows too */

enum { PROBE, CHECK, TIME, PROGRAM };
enum { OUTLIERS = 1, NANS, LARGE_MEAN, MIXED_SCALES }; /* a tensor's `stress` */
enum { POSITIVE = 1, ABOVE_ONE, NEGATIVE };            /* a float tensor's `below` */
enum { AT_NEW_ADDRESSES = 2 };                         /* in `on_gpu`, in place of 1 */

typedef struct {
  int64_t elements, element_bytes, mantissa_bits, is_read, is_written; /* an integer has none */
  int64_t below;          /* a bound on an integer input's values, a float's domain, or 0 */
  int64_t given;          /* where in the request its values lie, or 0 to generate them */
  int64_t stress, period; /* what is done to generated floats, and once in how many */
  int64_t is_packed;      /* a kernel that packs has no further claim on it */
} tensor_spec;

static inline size_t size_of(const tensor_spec *t) { return t->elements * t->element_bytes; }

/* An integer has none. */
static inline uint64_t exponent_bits(const tensor_spec *t) {
  return t->mantissa_bits ? (1ull << (8 * t->element_bytes - 1)) - (1ull << t->mantissa_bits) : 0;
}

typedef struct {
  char library[80], pack[64], run[64];
  int64_t packed_bytes, scratch_bytes, phases;
} kernel_spec;

typedef struct {
  int64_t mode, limit_ms, threads, seed, fixed_weights;
  int64_t min_rounds, budget_us; /* TIME */
  int64_t sample_count;          /* CHECK; for a PROGRAM, its counters */
  int64_t tensor_count, alignment, on_gpu, cold_weights;
  int64_t sampled; /* the tensor that samples come from */
  tensor_spec tensors[MAX_TENSORS];
  kernel_spec kernels[2]; /* candidate and baseline; CHECK uses the first */
  int64_t samples[];      /* the output elements to send back, or a PROGRAM's commands */
} request;

typedef struct {
  rlens_entry pack, run;
} kernel;

typedef struct {
  int guards_intact, inputs_intact;
  unsigned long long not_finite, digest, unwritten;
} findings;

static inline int rlens_is_guard(const char *bytes, size_t count) {
  while (count--)
    if ((unsigned char)bytes[count] != GUARD)
      return 0;
  return 1;
}

/* The child's exit statuses, which the host turns into messages. */
enum { NO_MEMORY = 10, NOT_LOADED, EXITED, BAD_REQUEST, TIMED_OUT };
enum { GPU_NOT_LOADED = 20, GPU_REFUSED, GPU_FAULT, GPU_LOST, GPU_TAKEN };

static inline void *rlens_need(void *memory) {
  if (!memory)
    _exit(NO_MEMORY);
  return memory;
}

static inline double rlens_now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}

/* random.c. A forked child has its server's addresses, and some suit one kernel better than
 * another. `shuffle` makes the next mapping land somewhere new, and gives a random number. */
unsigned rlens_shuffle_addresses(void);
void rlens_fill_input(const request *r, int index, void *data);

/* conditions.c. The start of a file's first line, cut down to what a JSON string can hold. */
typedef struct {
  char text[64];
} first_line;
first_line rlens_read_line(const char *path);
/* These watch files, and give a path within sysfs or else "". The first two give one that differs
 * from what their last call saw: a power mode or throttling, and a GPU's or the memory's clock. */
const char *rlens_changed_condition(void);
const char *rlens_changed_clock(void);
const char *rlens_throttled_now(void);

/* counter.c. A descriptor that counts this thread's core cycles, or -1 where the system has no such
 * counter. With one, the thread stays on its core. */
int rlens_open_cycle_counter(void);
