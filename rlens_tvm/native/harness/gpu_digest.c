/* Hashes an array where it lies, on the GPU. A driver that cannot compile PTX, as in some
 * containers, copies it to the host instead. */
#include "gpu.h"

static const char DIGEST_PTX[] = {
#embed "digest.ptx" suffix(, 0)
};
static void *digest_kernel, *digest_sums;

static gpu_digest on_host(const void *memory, uint64_t count, uint64_t masks) {
  uint32_t *words = rlens_need(malloc(4 * count + 4)), low = masks, high = masks >> 32;
  must(rlens_gpu.cuMemcpyDtoH_v2(words, memory, 4 * count));
  gpu_digest sums = {0};
  for (uint64_t i = 0; i < count; i++) {
    uint64_t x = words[i] + i * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9ull;
    sums.hash += x ^ x >> 32;
    sums.matches += (low && (words[i] & low) == low) + (high && (words[i] & high) == high);
  }
  free(words);
  return sums;
}

static void queue_digest(const void *memory, uint64_t words, uint64_t masks) {
  void *parameters[] = {&memory, &words, &masks, &digest_sums};
  must(rlens_gpu.driver.cuLaunchKernel(digest_kernel, MIN(512, words / 256 + 1), 1, 1, 256, 1, 1, 0,
                                       rlens_gpu.stream, parameters, NULL));
}

static int has_kernel(void) {
  void *module;
  if (!digest_sums) {
    must(rlens_gpu.driver.cuMemAlloc_v2(&digest_sums, sizeof(gpu_digest)));
    if (rlens_gpu.driver.cuModuleLoadData(&module, DIGEST_PTX) ||
        rlens_gpu.driver.cuModuleGetFunction(&digest_kernel, module, "digest"))
      digest_kernel = NULL;
  }
  return digest_kernel != NULL;
}

gpu_digest rlens_gpu_digest(const void *memory, uint64_t words, uint64_t masks) {
  if (!has_kernel())
    return on_host(memory, words, masks);
  gpu_digest sums;
  must(rlens_gpu.cuMemsetD8_v2(digest_sums, 0, sizeof sums));
  queue_digest(memory, words, masks);
  must(rlens_gpu.cuMemcpyDtoH_v2(&sums, digest_sums, sizeof sums));
  return sums;
}

/* Reading pushes lines out and leaves none to write back, which filling would. */
void rlens_gpu_chill(const void *data, size_t bytes) {
  enum { L2_BYTES = 38 };
  static void *ballast;
  static int cache_bytes;
  if (!ballast) {
    must(rlens_gpu.driver.cuDeviceGetAttribute(&cache_bytes, L2_BYTES, 0));
    must(rlens_gpu.driver.cuMemAlloc_v2(&ballast, 4 * (size_t)cache_bytes + 4));
  }
  if (!has_kernel())
    return must(rlens_gpu.cuMemsetD8_v2(ballast, 0, 4 * (size_t)cache_bytes));
  queue_digest(ballast, cache_bytes, 0);
  queue_digest(data, bytes / 4, 0);
}
