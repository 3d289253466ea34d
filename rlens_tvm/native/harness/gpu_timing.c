/* Times launches with a GPU's own clock. */
#include "gpu.h"

static struct {
  const rlens_job *run;
  void *graph;
} graphs[2]; /* of a request's two kernels; it times each the same number of times in a row */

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
  must(rlens_gpu.cuEventRecord(rlens_gpu.events[1], rlens_gpu.stream));
  must(rlens_gpu.cuEventSynchronize(rlens_gpu.events[1]));
  must(rlens_gpu.cuEventElapsedTime(&milliseconds, rlens_gpu.events[0], rlens_gpu.events[1]));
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
    must(rlens_gpu.cuEventRecord(rlens_gpu.events[0], rlens_gpu.stream));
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
