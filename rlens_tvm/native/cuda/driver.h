/* The CUDA driver, opened when it is needed. Every function here is in CUDA 10, and none needs a
 * toolkit or TVM's CUDA runtime. Each returns a CUresult, which is 0 for success. */
#pragma once

#include <dlfcn.h>
#include <stddef.h>

/* Device addresses are 64-bit integers to the driver, and are passed just as pointers are. */
#define RLENS_DRIVER_FUNCTIONS(F)                                                                  \
  F(cuDriverGetVersion, int *)                                                                     \
  F(cuDeviceGetName, char *, int, int)                                                             \
  F(cuDeviceGetAttribute, int *, int, int)                                                         \
  F(cuDeviceTotalMem_v2, size_t *, int)                                                            \
  F(cuDevicePrimaryCtxRetain, void **, int)                                                        \
  F(cuCtxGetCurrent, void **)                                                                      \
  F(cuCtxGetDevice, int *)                                                                         \
  F(cuCtxSetCurrent, void *)                                                                       \
  F(cuPointerGetAttribute, void *, int, const void *)                                              \
  F(cuModuleLoadData, void **, const void *)                                                       \
  F(cuModuleGetFunction, void **, void *, const char *)                                            \
  F(cuFuncSetAttribute, void *, int, int)                                                          \
  F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    void *, void **, void **)                                                                      \
  F(cuMemAlloc_v2, void **, size_t)

#define RLENS_DECLARE(name, ...) int (*name)(__VA_ARGS__);
typedef struct {
  void *library;
  RLENS_DRIVER_FUNCTIONS(RLENS_DECLARE)
} rlens_driver;

enum { CUDA_OUT_OF_MEMORY = 2, CUDA_NO_DEVICE = 100, CUDA_MISALIGNED_ADDRESS = 716 };
enum { CUDA_MAJOR = 75, CUDA_MINOR = 76 }; /* attributes of a device */

static inline int rlens_open_driver(rlens_driver *driver) {
  driver->library = dlopen("libcuda.so.1", RTLD_LAZY);
  int (*initialise)(unsigned) = NULL, error;
  if (!driver->library || !(*(void **)&initialise = dlsym(driver->library, "cuInit")))
    return CUDA_NO_DEVICE;
  if ((error = initialise(0)))
    return error;
#define RLENS_FIND(name, ...)                                                                      \
  if (!(*(void **)&driver->name = dlsym(driver->library, #name)))                                  \
    return CUDA_NO_DEVICE;
  RLENS_DRIVER_FUNCTIONS(RLENS_FIND)
  return 0;
}

/* Makes current the context that torch and the CUDA runtime use for that device. */
static inline int rlens_enter_device(const rlens_driver *driver, int device, void **context) {
  int error = driver->cuDevicePrimaryCtxRetain(context, device);
  return error ? error : driver->cuCtxSetCurrent(*context);
}

/* A CUDA kernel's `pack` or `run`. It queues its work on the stream, and returns a CUresult.
 * Only `run`'s twin that ends in _in reads `scratch`. */
typedef int (*rlens_cuda_entry)(void *const *tensors, void *packed, void *stream, void *scratch);
