/* The harness on a GPU: the first one that the server's CUDA_VISIBLE_DEVICES leaves it. */
#pragma once

#include "../cuda/driver.h"
#include "harness.h"

/* What the harness needs beyond a launcher. These too are in CUDA 10.0. */
#define HARNESS_FUNCTIONS(F)                                                                       \
  F(cuStreamCreate, void **, unsigned)                                                             \
  F(cuMemFree_v2, void *)                                                                          \
  F(cuMemsetD8_v2, void *, unsigned char, size_t)                                                  \
  F(cuMemcpyHtoD_v2, void *, const void *, size_t)                                                 \
  F(cuMemcpyDtoH_v2, void *, const void *, size_t)                                                 \
  F(cuEventCreate, void **, unsigned)                                                              \
  F(cuEventRecord, void *, void *)                                                                 \
  F(cuEventSynchronize, void *)                                                                    \
  F(cuEventElapsedTime, float *, void *, void *)
/* From CUDA 10.1. An older driver's launches are timed one by one. */
#define GRAPH_FUNCTIONS(F)                                                                         \
  F(cuStreamBeginCapture_v2, void *, int)                                                          \
  F(cuStreamEndCapture, void *, void **)                                                           \
  F(cuGraphInstantiate, void **, void *, void **, char *, size_t)                                  \
  F(cuGraphLaunch, void *, void *)                                                                 \
  F(cuGraphDestroy, void *)                                                                        \
  F(cuGraphExecDestroy, void *)

typedef struct {
  rlens_driver driver;
  HARNESS_FUNCTIONS(RLENS_DECLARE)
  GRAPH_FUNCTIONS(RLENS_DECLARE)
  int has_graphs;
  void *stream; /* copies and fills wait for its work, and it for them */
  void *events[2];
} gpu_context;

/* Ends the child on an error. What is not known to be the kernel's fault is the device's. */
static inline void must(int error) {
  if (error == CUDA_OUT_OF_MEMORY)
    _exit(NO_MEMORY);
  if (error == 200 || error == 209 || error == 218 || error == 221 || error == 222 || error == 500)
    _exit(GPU_NOT_LOADED);
  if (error == 1 || error == 701)
    _exit(GPU_REFUSED);
  if (error == 700 || error == 702 || (error >= 714 && error <= 719))
    _exit(GPU_FAULT);
  if (error)
    _exit(GPU_LOST);
}

/* gpu.c. A job's entry is an rlens_cuda_entry here. */
extern gpu_context rlens_gpu;
void rlens_gpu_open(void);
void rlens_gpu_launch(const rlens_job *job);

/* gpu_digest.c. Of some 32-bit words: a sum of their hashes, and how many times one had all the
 * bits of a half of `masks`. A half that is 0 matches nothing. */
typedef struct {
  uint64_t hash, matches;
} gpu_digest;
gpu_digest rlens_gpu_digest(const void *memory, uint64_t words, uint64_t masks);
/* Leaves the data in the GPU's cache, and nothing else. */
void rlens_gpu_chill(const void *data, size_t bytes);

/* gpu_arrays.c. A temporary is GPU memory that lasts for one request. */
void rlens_gpu_tensors(const request *r, void **tensors);
void *rlens_gpu_temporary(size_t bytes);
void rlens_gpu_free_temporaries(void);
findings rlens_gpu_check(const request *r, kernel k, uint64_t *samples);

/* gpu_timing.c. `time` gives the seconds of that many calls, each after a `pack` unless that is
 * null. `tidy` frees what a request has left. */
double rlens_gpu_time(const request *r, const rlens_job *pack, const rlens_job *run, int64_t calls);
void rlens_gpu_tidy(void);

/* gpu_probe.c */
void rlens_probe_gpu(FILE *reply);
