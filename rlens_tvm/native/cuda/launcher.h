/* The host's half of a CUDA kernel. backends/cuda/launcher.py defines its sizes, its names,
 * `cubin`, `ptx` and `launches`, and then includes this. */
#include "driver.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#define MAX_CONTEXTS 64
#define STATIC_SHARED_BYTES (48 << 10)

enum { PACKING, RUNNING, JOINING, KERNELS };
enum { POINTER_DEVICE = 9, MAX_DYNAMIC_SHARED = 8 };

#define STREAM_PER_THREAD ((void *)2)

/* Work on one stream runs in order, so its calls can share their scratch memory. */
typedef struct workspace {
  void *stream, *memory;
  pthread_t thread;
  struct workspace *next;
} workspace;

typedef struct {
  void *context, *functions[KERNELS];
  workspace *workspaces;
} loaded;

static rlens_driver driver;
static loaded modules[MAX_CONTEXTS];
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

/* The code as loaded in the current context. With none, it enters the device that has `memory`. */
static int find(const void *memory, loaded **found) {
  static int opened;
  int error = opened ? 0 : rlens_open_driver(&driver), device;
  void *context;
  if (!(opened = !error) || (error = driver.cuCtxGetCurrent(&context)))
    return error;
  if (!context && ((error = driver.cuPointerGetAttribute(&device, POINTER_DEVICE, memory)) ||
                   (error = rlens_enter_device(&driver, device, &context))))
    return error;
  for (*found = modules; *found < modules + MAX_CONTEXTS; ++*found) {
    if (!(*found)->context && (error = load(*found)))
      return error;
    if (!(*found)->context || (*found)->context == context)
      return (*found)->context = context, 0;
  }
  return CUDA_OUT_OF_MEMORY;
}

static int find_scratch(loaded *code, void *stream, void **memory) {
  workspace *own = code->workspaces;
  while (own && (own->stream != stream ||
                 (stream == STREAM_PER_THREAD && !pthread_equal(own->thread, pthread_self()))))
    own = own->next;
  if (!own) {
    int error = (own = malloc(sizeof *own)) ? driver.cuMemAlloc_v2(memory, SCRATCH_BYTES)
                                            : CUDA_OUT_OF_MEMORY;
    if (error)
      return free(own), error;
    *own = (workspace){stream, *memory, pthread_self(), code->workspaces};
    code->workspaces = own;
  }
  return *memory = own->memory, 0;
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
