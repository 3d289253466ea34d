/* A GPU's context, launches and clock. */
#include "gpu.h"

#include <string.h>
#include <unistd.h>

gpu_context rlens_gpu;
#define must rlens_gpu_must

static void *events[2];
static struct {
  const rlens_job *run;
  void *graph;
} graphs[2]; /* of a request's two kernels; it times each the same number of times in a row */

void rlens_gpu_must(int error) {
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
    must(g->cuEventCreate(&events[i], 0));
}

void rlens_gpu_launch(const rlens_job *job) {
  rlens_cuda_entry entry = (rlens_cuda_entry)(void (*)(void))job->entry;
  must(entry(job->tensors, job->packed, rlens_gpu.stream, job->scratch));
}

static void queue_calls(const rlens_job *pack, const rlens_job *run, int64_t calls) {
  while (calls--) {
    if (pack)
      rlens_gpu_launch(pack);
    rlens_gpu_launch(run);
  }
}

static void *graph_of(const rlens_job *pack, const rlens_job *run, int64_t calls) {
  int slot = graphs[0].run && graphs[0].run != run;
  if (!graphs[slot].run) {
    void *graph;
    must(rlens_gpu.cuStreamBeginCapture_v2(rlens_gpu.stream, 0));
    queue_calls(pack, run, calls);
    must(rlens_gpu.cuStreamEndCapture(rlens_gpu.stream, &graph));
    must(rlens_gpu.cuGraphInstantiate(&graphs[slot].graph, graph, NULL, NULL, 0));
    must(rlens_gpu.cuGraphDestroy(graph));
    graphs[slot].run = run;
  }
  return graphs[slot].graph;
}

static double stop_clock(void) {
  float milliseconds;
  must(rlens_gpu.cuEventRecord(events[1], rlens_gpu.stream));
  must(rlens_gpu.cuEventSynchronize(events[1]));
  must(rlens_gpu.cuEventElapsedTime(&milliseconds, events[0], events[1]));
  return 1e-3 * milliseconds;
}

/* Short kernels run as a graph, since the host could not launch them as fast as they end. A first
 * replay keeps the GPU busy while the timed one is queued. */
double rlens_gpu_time(const request *r, const rlens_job *pack, const rlens_job *run,
                      int64_t calls) {
  int64_t together = r->cold_weights ? 1 : calls;
  void *graph = together > 1 && rlens_gpu.has_graphs ? graph_of(pack, run, calls) : NULL;
  double seconds = 0;
  for (int64_t done = 0; done < calls; done += together) {
    if (r->cold_weights)
      rlens_gpu_chill(run->tensors[0], size_of(&r->tensors[0]));
    if (graph)
      must(rlens_gpu.cuGraphLaunch(graph, rlens_gpu.stream));
    must(rlens_gpu.cuEventRecord(events[0], rlens_gpu.stream));
    if (graph)
      must(rlens_gpu.cuGraphLaunch(graph, rlens_gpu.stream));
    else
      queue_calls(pack, run, together);
    seconds += stop_clock();
  }
  return seconds;
}

void rlens_gpu_tidy(void) {
  for (int i = 0; i < 2; i++)
    if (graphs[i].run)
      must(rlens_gpu.cuGraphExecDestroy(graphs[i].graph));
  memset(graphs, 0, sizeof graphs);
  rlens_gpu_free_temporaries();
}
#undef must
