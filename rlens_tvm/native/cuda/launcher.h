/* The host's half of a CUDA kernel. backends/cuda/launcher.py defines TENSORS, PACK, RUN, `cubin`, `ptx`
 * and `launches`, and then includes this. */
#include "driver.h"

#include <pthread.h>
#include <stdint.h>

#define MAX_CONTEXTS 64
#define STATIC_SHARED_BYTES (48 << 10)

enum { PACKING, RUNNING };
enum { POINTER_DEVICE = 9, MAX_DYNAMIC_SHARED = 8 };

typedef struct {
  void *context, *functions[2];
} loaded;

static rlens_driver driver;
static loaded modules[MAX_CONTEXTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static unsigned dynamic_shared(int which) {
  return launches[which].shared_bytes > STATIC_SHARED_BYTES ? launches[which].shared_bytes : 0;
}

static int load(loaded *to) {
  void *module;
  int version, error = driver.cuDriverGetVersion(&version);
  /* A driver that is too old for the cubin, or is for another chip, compiles the PTX itself. */
  if (!error && (version < 12000 || driver.cuModuleLoadData(&module, cubin)))
    error = driver.cuModuleLoadData(&module, ptx);
  for (int which = PACKING; !error && which <= RUNNING; which++) {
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

static int launch(int which, void **pointers, int count, void *stream) {
  void *parameters[TENSORS];
  for (int i = 0; i < count; i++) {
    if ((uintptr_t)pointers[i] % 16)
      return CUDA_MISALIGNED_ADDRESS; /* on the GPU that would ruin the whole context */
    parameters[i] = &pointers[i];
  }
  loaded *code;
  pthread_mutex_lock(&lock);
  int error = find(pointers[0], &code);
  pthread_mutex_unlock(&lock);
  return error ? error
               : driver.cuLaunchKernel(code->functions[which], launches[which].blocks, 1, 1,
                                       launches[which].threads, 1, 1, dynamic_shared(which), stream,
                                       parameters, NULL);
}

__attribute__((visibility("default"))) int PACK(void *const *tensors, void *packed, void *stream) {
  return launches[PACKING].blocks ? launch(PACKING, (void *[]){tensors[1], packed}, 2, stream) : 0;
}

__attribute__((visibility("default"))) int RUN(void *const *tensors, void *packed, void *stream) {
  void *pointers[TENSORS];
  for (int i = 0; i < TENSORS; i++)
    pointers[i] = i == 1 && launches[PACKING].blocks ? packed : tensors[i];
  return launch(RUNNING, pointers, TENSORS, stream);
}
