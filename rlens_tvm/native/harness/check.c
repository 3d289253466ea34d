/* Runs a kernel once between guards, and reports what it wrote. The host judges the values. */
#include "modes.h"

static size_t guard_after(const request *r, size_t bytes) { return -bytes % r->alignment; }

/* Memory filled with NaN between guard bytes, and then an unreadable page. */
static char *guarded(const request *r, size_t bytes) {
  size_t page = sysconf(_SC_PAGESIZE), after = guard_after(r, bytes);
  size_t usable = (GUARD_BYTES + bytes + after + page - 1) / page * page;
  char *map = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  rlens_need(map == MAP_FAILED ? NULL : map);
  madvise(map, usable, MADV_HUGEPAGE);
  mprotect(map + usable, page, PROT_NONE);
  char *data = map + usable - after - bytes;
  memset(data - GUARD_BYTES, GUARD, GUARD_BYTES);
  memset(data, 0xff, bytes);
  memset(data + bytes, GUARD, after);
  return data;
}

static int guards_intact(const request *r, const char *data, size_t bytes) {
  return rlens_is_guard(data - GUARD_BYTES, GUARD_BYTES) &&
         rlens_is_guard(data + bytes, guard_after(r, bytes));
}

static uint64_t element(const tensor_spec *tensor, const void *data, int64_t i) {
  if (tensor->element_bytes == 8)
    return ((const uint64_t *)data)[i];
  if (tensor->element_bytes == 1)
    return ((const uint8_t *)data)[i];
  return tensor->element_bytes == 2 ? ((const uint16_t *)data)[i] : ((const uint32_t *)data)[i];
}

static uint64_t digest(const tensor_spec *tensor, const char *data) {
  uint64_t hash = 0;
  size_t bytes = size_of(tensor);
  for (size_t at = 0; at < bytes; at += 4) {
    uint32_t word = 0;
    if (at + 4 <= bytes)
      memcpy(&word, data + at, 4);
    else
      memcpy(&word, data + at, bytes - at);
    hash = (hash << 23 | hash >> 41) + (word + 1ull) * ((at + 1) * 0x9e3779b97f4a7c15ull);
  }
  return hash;
}

static void run_on_cpu(const request *r, kernel k, void *const *tensors, rlens_job job) {
  rlens_pool *pool = rlens_need(rlens_pool_create());
  void *passed[MAX_TENSORS];
  job.tensors = memcpy(passed, tensors, sizeof passed);
  if (r->kernels[0].packed_bytes) {
    rlens_pool_run(pool, &job);
    for (int i = 0; i < r->tensor_count; i++)
      passed[i] = r->tensors[i].is_packed ? NULL : passed[i];
    memset(job.scratch, 0xff, job.scratch_bytes * r->threads);
  }
  job.entry = k.run;
  rlens_pool_run(pool, &job);
}

static findings check_on_cpu(const request *r, kernel k, uint64_t *samples) {
  const kernel_spec *spec = &r->kernels[0];
  int output = r->tensor_count - 1;
  void *tensors[MAX_TENSORS] = {0};
  uint64_t before[MAX_TENSORS];
  for (int i = 0; i <= output; i++) {
    tensors[i] = guarded(r, size_of(&r->tensors[i]));
    if (r->tensors[i].is_read) {
      rlens_fill_input(r, i, tensors[i]);
      before[i] = digest(&r->tensors[i], tensors[i]);
    }
  }
  size_t scratch_bytes = spec->scratch_bytes * r->threads;
  char *packed = guarded(r, spec->packed_bytes), *scratch = guarded(r, scratch_bytes);
  rlens_job job = {k.pack, NULL, packed, scratch, spec->scratch_bytes, r->threads, spec->phases};
  run_on_cpu(r, k, tensors, job);

  int guards = guards_intact(r, job.packed, spec->packed_bytes) &&
               guards_intact(r, job.scratch, scratch_bytes),
      inputs = 1;
  unsigned long long written = 0;
  for (int i = 0; i <= output; i++) {
    guards &= guards_intact(r, tensors[i], size_of(&r->tensors[i]));
    if (r->tensors[i].is_written)
      written = 31 * written + digest(&r->tensors[i], tensors[i]);
    else
      inputs &= before[i] == digest(&r->tensors[i], tensors[i]);
  }
  const tensor_spec *result = &r->tensors[r->sampled];
  uint64_t exponent = exponent_bits(result), not_finite = 0, unwritten = 0;
  for (int64_t i = 0; r->sample_count && exponent && i < result->elements; i++) {
    uint64_t bits = element(result, tensors[r->sampled], i);
    not_finite += (bits & exponent) == exponent;
    unwritten += bits == ~0ull >> (64 - 8 * result->element_bytes);
  }
  for (int64_t i = 0; i < r->sample_count; i++)
    samples[i] = element(result, tensors[r->sampled], r->samples[i]);
  return (findings){guards, inputs, not_finite, written, unwritten};
}

void rlens_check(const request *r, kernel k, FILE *reply) {
  uint64_t *samples = rlens_need(calloc(r->sample_count + 1, sizeof *samples));
  findings found = (r->on_gpu ? rlens_gpu_check : check_on_cpu)(r, k, samples);
  fprintf(reply,
          "{\"guards_intact\": %d, \"inputs_intact\": %d, \"not_finite\": %llu, "
          "\"unwritten\": %llu, \"digest\": \"%016llx\", \"sample_bits\": [",
          found.guards_intact, found.inputs_intact, found.not_finite, found.unwritten,
          found.digest);
  for (int64_t i = 0; i < r->sample_count; i++)
    fprintf(reply, "%s%llu", i ? "," : "", (unsigned long long)samples[i]);
  fprintf(reply, "]}");
  free(samples);
}
