/* A GPU's arrays, each between guard bytes, and the check of a kernel on them. A workload's inputs
 * stay there from one request to the next. */
#include "gpu.h"

#define WHOLE_COPY_BYTES (16 << 20) /* up to this, one copy is quicker than one for each sample */

typedef struct {
  char *data;
  size_t bytes;
} gpu_array;

static struct {
  int64_t count, seed;
  tensor_spec specs[MAX_TENSORS];
  gpu_array arrays[MAX_TENSORS];
  uint64_t hashes[MAX_TENSORS];
} kept;
static gpu_array temporaries[4];
static int temporary_count;

static gpu_array new_array(size_t bytes) {
  void *start;
  must(rlens_gpu.driver.cuMemAlloc_v2(&start, bytes + 2 * GUARD_BYTES));
  must(rlens_gpu.cuMemsetD8_v2(start, GUARD, bytes + 2 * GUARD_BYTES));
  return (gpu_array){(char *)start + GUARD_BYTES, bytes};
}

static void release(gpu_array array) { must(rlens_gpu.cuMemFree_v2(array.data - GUARD_BYTES)); }

static char *spoiled(gpu_array array) {
  if (array.bytes)
    must(rlens_gpu.cuMemsetD8_v2(array.data, 0xff, array.bytes));
  return array.data;
}

static gpu_digest digest_array(gpu_array array, uint64_t masks) {
  return rlens_gpu_digest(array.data, (array.bytes + 3) / 4, masks);
}

void *rlens_gpu_temporary(size_t bytes) {
  return spoiled(temporaries[temporary_count++] = new_array(bytes));
}

void rlens_gpu_free_temporaries(void) {
  while (temporary_count)
    release(temporaries[--temporary_count]);
}

void rlens_gpu_tensors(const request *r, void **tensors) {
  tensor_spec specs[MAX_TENSORS];
  memcpy(specs, r->tensors, sizeof specs);
  for (int i = 0; i < MAX_TENSORS; i++)
    specs[i].given = specs[i].given > 0;
  /* Any values will do for timing. */
  int stays = r->on_gpu != AT_NEW_ADDRESSES && !memcmp(specs, kept.specs, sizeof specs) &&
              (r->mode == TIME || r->seed == kept.seed);
  if (!stays) {
    while (kept.count)
      release(kept.arrays[--kept.count]);
    if (r->on_gpu == AT_NEW_ADDRESSES)
      rlens_gpu_temporary(rlens_shuffle_addresses() % (32 << 20));
    for (; kept.count < r->tensor_count; kept.count++)
      kept.arrays[kept.count] = new_array(size_of(&specs[kept.count]));
    memcpy(kept.specs, specs, sizeof specs);
    kept.seed = r->seed;
  }
  for (int i = 0; i < r->tensor_count; i++) {
    gpu_array array = kept.arrays[i];
    tensors[i] = array.data;
    if (!specs[i].is_read || (stays && !specs[i].given))
      continue;
    void *values = rlens_need(malloc(array.bytes));
    rlens_fill_input(r, i, values);
    must(rlens_gpu.cuMemcpyHtoD_v2(array.data, values, array.bytes));
    free(values);
    kept.hashes[i] = digest_array(array, 0).hash;
  }
}

static int has_guards(gpu_array array) {
  char seen[2][GUARD_BYTES];
  must(rlens_gpu.cuMemcpyDtoH_v2(seen[0], array.data - GUARD_BYTES, GUARD_BYTES));
  must(rlens_gpu.cuMemcpyDtoH_v2(seen[1], array.data + array.bytes, GUARD_BYTES));
  return rlens_is_guard(seen[0], GUARD_BYTES) && rlens_is_guard(seen[1], GUARD_BYTES);
}

static void fetch_samples(const request *r, gpu_array out, uint64_t *samples) {
  size_t size = r->tensors[r->tensor_count - 1].element_bytes;
  char *whole = out.bytes <= WHOLE_COPY_BYTES ? rlens_need(malloc(out.bytes)) : NULL;
  if (whole)
    must(rlens_gpu.cuMemcpyDtoH_v2(whole, out.data, out.bytes));
  for (int64_t i = 0; i < r->sample_count; i++)
    if (whole)
      memcpy(samples + i, whole + r->samples[i] * size, size);
    else
      must(rlens_gpu.cuMemcpyDtoH_v2(samples + i, out.data + r->samples[i] * size, size));
  free(whole);
}

findings rlens_gpu_check(const request *r, kernel k, uint64_t *samples) {
  void *tensors[MAX_TENSORS];
  rlens_gpu_tensors(r, tensors);
  int last = r->tensor_count - 1;
  gpu_array out = kept.arrays[last];
  spoiled(out);
  rlens_job job = {k.pack, tensors, rlens_gpu_temporary(r->kernels[0].packed_bytes),
                   rlens_gpu_temporary(r->kernels[0].scratch_bytes)};
  rlens_gpu_launch(&job);
  job.entry = k.run;
  rlens_gpu_launch(&job);

  uint64_t exponent = exponent_bits(&r->tensors[last]);
  int is_narrow = exponent && r->tensors[last].element_bytes == 2;
  gpu_digest sums = digest_array(out, is_narrow ? exponent << 48 | exponent : exponent);
  /* The last word may end in guard bytes, which can look like a NaN. */
  sums.matches -= is_narrow && out.bytes % 4 && (GUARD * 0x101 & exponent) == exponent;
  findings found = {1, 1, sums.matches, sums.hash};
  for (int i = 0; i < temporary_count; i++)
    found.guards_intact &= has_guards(temporaries[i]);
  for (int i = 0; i <= last; i++) {
    found.guards_intact &= has_guards(kept.arrays[i]);
    found.inputs_intact &= i == last || digest_array(kept.arrays[i], 0).hash == kept.hashes[i];
  }
  fetch_samples(r, out, samples);
  if (!found.guards_intact || !found.inputs_intact)
    memset(kept.specs, 0, sizeof kept.specs);
  return found;
}
