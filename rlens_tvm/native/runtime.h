/* The kernel contract, and the threads and memory that every caller of a kernel supplies. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define RLENS_MAX_THREADS 256
#ifndef RLENS_LINKAGE
#define RLENS_LINKAGE
#endif

/* A kernel's `pack` or `run`. It is called once for each `thread` in [0, threads), in any order or
 * at the same time. `tensors` holds the inputs and then the outputs; `scratch` is the thread's own.
 * One with phases is then called for [threads, 2 * threads), and so on, and shares thread 0's
 * scratch.
 */
typedef void (*rlens_entry)(void *const *tensors, void *packed, void *scratch, int64_t thread,
                            int64_t threads);

typedef struct {
  rlens_entry entry;
  void *const *tensors;
  void *packed;
  char *scratch; /* `threads` blocks of `scratch_bytes`, a multiple of 64 */
  int64_t scratch_bytes;
  int64_t threads;
  int64_t phases, phase; /* no phases means one */
} rlens_job;

/* A pool starts its threads when a job first needs them. It takes one job at a time. */
typedef struct rlens_pool rlens_pool;
RLENS_LINKAGE rlens_pool *rlens_pool_create(void);
RLENS_LINKAGE void rlens_pool_run(rlens_pool *pool, const rlens_job *job);
RLENS_LINKAGE void rlens_pool_destroy(rlens_pool *pool);

/* Page-aligned memory for packed weights and scratch; null when there is none. */
RLENS_LINKAGE void *rlens_alloc(size_t bytes);
RLENS_LINKAGE void rlens_free(void *memory, size_t bytes);
