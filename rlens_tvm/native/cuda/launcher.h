/* The host's half of a CUDA kernel. backends/cuda/launcher.py defines its sizes, its names,
 * `cubin`, `ptx` and `launches`, and then includes this. */
#include "driver.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#define STATIC_SHARED_BYTES (48 << 10)

enum { PACKING, RUNNING, JOINING, KERNELS };
enum { POINTER_BUFFER_ID = 7, POINTER_DEVICE = 9, MAX_DYNAMIC_SHARED = 8 };
enum { RELAXED_CAPTURE = 2, NO_DESTRUCTOR_SYNC = 1, MOVE_TO_GRAPH = 1, CAPTURE_UNSUPPORTED = 900 };

#define STREAM_PER_THREAD ((void *)2)

/* Each is null in an older driver. The first came in CUDA 10.0, two in 10.1 and three in 11.3. */
#define CAPTURE_FUNCTIONS(F)                                                                       \
  F(cuStreamIsCapturing, void *, int *)                                                            \
  F(cuThreadExchangeStreamCaptureMode, int *)                                                      \
  F(cuStreamGetCaptureInfo, void *, int *, uint64_t *)                                             \
  F(cuStreamGetCaptureInfo_v2, void *, int *, uint64_t *, void **, void **, size_t *)              \
  F(cuUserObjectCreate, void **, void *, void (*)(void *), unsigned, unsigned)                     \
  F(cuGraphRetainUserObject, void *, void *, unsigned, unsigned)

/* Work on one stream runs in order, so its calls can share their scratch memory. A graph may be
 * launched on any stream, so what is captured shares only within that capture. */
typedef struct {
  void *stream;
  pthread_t thread;
  int is_captured;
  uint64_t capture;
} sequence;

typedef struct workspace {
  sequence owner;
  void *memory;
  _Atomic int is_free; /* once its graph is gone */
  struct workspace *next;
} workspace;

/* A new context may have the address of one that was reset or destroyed. The marker is memory that
 * goes with the context, and the driver never gives the same number to another allocation. */
typedef struct loaded {
  void *context, *marker, *functions[KERNELS];
  uint64_t marker_id;
  workspace *workspaces;
  struct loaded *next;
} loaded;

static rlens_driver driver;
static struct {
  CAPTURE_FUNCTIONS(RLENS_DECLARE)
} graphs;
static loaded *modules;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static unsigned dynamic_shared(int which) {
  return launches[which].shared_bytes > STATIC_SHARED_BYTES ? launches[which].shared_bytes : 0;
}

static int is_jetson(int generation) {
  return generation == 53 || generation == 62 || generation == 72 || generation == 87;
}

static int load(loaded *to) {
  void *module;
  int version, device, major, minor, error;
  if ((error = driver.cuDriverGetVersion(&version)) || (error = driver.cuCtxGetDevice(&device)) ||
      (error = driver.cuDeviceGetAttribute(&major, CUDA_MAJOR, device)) ||
      (error = driver.cuDeviceGetAttribute(&minor, CUDA_MINOR, device)))
    return error;
  /* A driver that is too old for the cubin, or is for another chip, compiles the PTX itself. NVIDIA
   * promises nothing of a cubin that goes to or from a Jetson, even if it loads. */
  int own = 10 * major + minor;
  int foreign = own != GENERATION && (is_jetson(own) || is_jetson(GENERATION));
  if (version < 12000 || foreign || driver.cuModuleLoadData(&module, cubin))
    error = driver.cuModuleLoadData(&module, ptx);
  for (int which = PACKING; !error && which < KERNELS; which++) {
    if (launches[which].blocks)
      error = driver.cuModuleGetFunction(&to->functions[which], module, launches[which].name);
    if (!error && dynamic_shared(which))
      error = driver.cuFuncSetAttribute(to->functions[which], MAX_DYNAMIC_SHARED,
                                        dynamic_shared(which));
  }
  return error;
}

static int open_driver(void) {
  int error = rlens_open_driver(&driver);
#define FIND(name, ...) *(void **)&graphs.name = error ? NULL : dlsym(driver.library, #name);
  CAPTURE_FUNCTIONS(FIND)
  return error;
}

/* During a capture, the driver allocates only for a thread that has relaxed its rules. */
static int allocate(void **memory, size_t bytes) {
  int mode = RELAXED_CAPTURE, (*exchange)(int *) = graphs.cuThreadExchangeStreamCaptureMode;
  int is_relaxed = exchange && !exchange(&mode), error = driver.cuMemAlloc_v2(memory, bytes);
  if (is_relaxed)
    exchange(&mode);
  return error;
}

static uint64_t buffer_id(const void *memory) {
  uint64_t id;
  return driver.cuPointerGetAttribute(&id, POINTER_BUFFER_ID, memory) ? 0 : id;
}

/* The code as loaded in the current context. With none, it enters the device that has `memory`. */
static int find(const void *memory, loaded **found) {
  static int opened;
  int error = opened ? 0 : open_driver(), device;
  void *context;
  if (!(opened = !error) || (error = driver.cuCtxGetCurrent(&context)))
    return error;
  if (!context && ((error = driver.cuPointerGetAttribute(&device, POINTER_DEVICE, memory)) ||
                   (error = rlens_enter_device(&driver, device, &context))))
    return error;
  loaded **place = &modules;
  while (*place && (*place)->context != context)
    place = &(*place)->next;
  if (!*place || buffer_id((*place)->marker) != (*place)->marker_id) {
    /* The old workspaces are dropped and not freed, since a graph may yet release one. */
    loaded fresh = {.context = context, .next = *place ? (*place)->next : NULL};
    if ((error = load(&fresh)) || (error = allocate(&fresh.marker, 1)))
      return error;
    if (!*place && !(*place = malloc(sizeof fresh)))
      return CUDA_OUT_OF_MEMORY;
    fresh.marker_id = buffer_id(fresh.marker);
    **place = fresh;
  }
  return *found = *place, 0;
}

static int find_sequence(void *stream, sequence *s) {
  *s = (sequence){stream, stream == STREAM_PER_THREAD ? pthread_self() : 0};
  int error = graphs.cuStreamIsCapturing ? graphs.cuStreamIsCapturing(stream, &s->is_captured) : 0;
  if (error || !s->is_captured)
    return error;
  if (!graphs.cuStreamGetCaptureInfo)
    return CAPTURE_UNSUPPORTED;
  return graphs.cuStreamGetCaptureInfo(stream, &s->is_captured, &s->capture);
}

static int belongs_to(const workspace *w, const sequence *s) {
  return !w->is_free && w->owner.stream == s->stream && w->owner.thread == s->thread &&
         w->owner.is_captured == s->is_captured && w->owner.capture == s->capture;
}

static void release(void *own) { ((workspace *)own)->is_free = 1; }

/* The driver says when the graph and all that was made of it are gone, and their work is done. */
static int lend_to_graph(workspace *own, void *stream) {
  void *graph, *object;
  uint64_t id;
  int status, error = graphs.cuStreamGetCaptureInfo_v2(stream, &status, &id, &graph, NULL, NULL);
  if (error || (error = graphs.cuUserObjectCreate(&object, own, release, 1, NO_DESTRUCTOR_SYNC)))
    return error;
  return graphs.cuGraphRetainUserObject(graph, object, 1, MOVE_TO_GRAPH);
}

static int find_scratch(loaded *code, void *stream, void **memory) {
  sequence s;
  int error = find_sequence(stream, &s);
  if (error)
    return error;
  workspace *own = NULL;
  for (workspace *w = code->workspaces; w; w = w->next) {
    if (belongs_to(w, &s))
      return *memory = w->memory, 0;
    own = w->is_free ? w : own;
  }
  if (!own) {
    own = calloc(1, sizeof *own);
    if ((error = own ? allocate(&own->memory, SCRATCH_BYTES) : CUDA_OUT_OF_MEMORY))
      return free(own), error;
    own->next = code->workspaces, code->workspaces = own;
  }
  own->owner = s, own->is_free = 0, *memory = own->memory;
  return s.is_captured && graphs.cuUserObjectCreate ? lend_to_graph(own, stream) : 0;
}

/* The kernels from `first` to `last`. The lock keeps another thread's from coming between them. */
static int launch(int first, int last, void **pointers, int count, void *stream) {
  void *parameters[TENSORS + 1];
  for (int i = 0; i < count; i++) {
    if ((uintptr_t)pointers[i] % 16)
      return CUDA_MISALIGNED_ADDRESS; /* on the GPU that would ruin the whole context */
    parameters[i] = &pointers[i];
  }
  loaded *code;
  pthread_mutex_lock(&lock);
  int error = find(pointers[0], &code);
  if (!error && last == JOINING && !pointers[TENSORS])
    error = find_scratch(code, stream, &pointers[TENSORS]);
  for (int which = first; !error && which <= last; which++)
    error = driver.cuLaunchKernel(code->functions[which], launches[which].blocks, 1, 1,
                                  launches[which].threads, 1, 1, dynamic_shared(which), stream,
                                  parameters, NULL);
  pthread_mutex_unlock(&lock);
  return error;
}

#define EXPORTED __attribute__((visibility("default")))

EXPORTED int PACK(void *const *tensors, void *packed, void *stream) {
  void *pointers[TENSORS + 1] = {tensors[1], packed};
  return launches[PACKING].blocks ? launch(PACKING, PACKING, pointers, 2, stream) : 0;
}

EXPORTED int RUN_IN(void *const *tensors, void *packed, void *stream, void *scratch) {
  void *pointers[TENSORS + 1] = {[TENSORS] = scratch};
  for (int i = 0; i < TENSORS; i++)
    pointers[i] = i == 1 && launches[PACKING].blocks ? packed : tensors[i];
  int splits = SCRATCH_BYTES > 0;
  return launch(RUNNING, RUNNING + splits, pointers, TENSORS + splits, stream);
}

EXPORTED int RUN(void *const *tensors, void *packed, void *stream) {
  return RUN_IN(tensors, packed, stream, NULL);
}
