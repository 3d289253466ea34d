/* A GPU's context, and launches in it. */
#include "gpu.h"

gpu_context rlens_gpu;

void rlens_gpu_open(void) {
  void *context;
  gpu_context *g = &rlens_gpu;
  int found = !rlens_open_driver(&g->driver);
#define FIND(name, ...) found = found && (*(void **)&g->name = dlsym(g->driver.library, #name));
  HARNESS_FUNCTIONS(FIND)
  int error = found ? rlens_enter_device(&g->driver, 0, &context) : CUDA_NO_DEVICE;
  if (error)
    _exit(error == 46 || error == 101 || error == 216 ? GPU_TAKEN : GPU_LOST);
  GRAPH_FUNCTIONS(FIND)
  g->has_graphs = found;
  must(g->cuStreamCreate(&g->stream, 0));
  for (int i = 0; i < 2; i++)
    must(g->cuEventCreate(&g->events[i], 0));
}

void rlens_gpu_launch(const rlens_job *job) {
  rlens_cuda_entry entry = (rlens_cuda_entry)(void (*)(void))job->entry;
  must(entry(job->tensors, job->packed, rlens_gpu.stream, job->scratch));
}
