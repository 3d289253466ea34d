/* Calls a kernel as TVM calls its own functions, with TVM's threads and memory.
 * interop/tvm_module.py writes the tables. Like a model's driver, it is built for the plainest CPU.
 */
#include "cpu.h"
#include "ffi.h"
#include "runtime.h"

#include <string.h>

#define MAX_TENSORS 16

typedef struct {
  int slot,
      is_output; /* its place among the kernel's tensors; MAX_TENSORS for the packed weights */
  uint8_t code, bits;
  int rank;
  int64_t shape[8];
  const char *complaint;
} parameter;

typedef struct {
  uint32_t word, bits;
  const char *complaint;
} requirement;

typedef struct {
  rlens_entry pack, run; /* either may be null */
  int64_t own_packed_bytes, scratch_bytes, threads, phases;
  const requirement *requirements;
  int count;
  const char *complaint;
  parameter parameters[MAX_TENSORS + 1];
} function;

/* TVM fills these in when it loads the library. */
#define FROM_LOADER __attribute__((weak, visibility("default")))
FROM_LOADER int (*__TVMBackendParallelLaunch)(tvm_task *, void *, int);
FROM_LOADER void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int);
FROM_LOADER int (*__TVMBackendFreeWorkspace)(int, int, void *);
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

static int refuse(const char *message) {
  return TVMFFIErrorSetRaisedFromCStr("ValueError", message), -1;
}

/* The data, if the value is such a tensor. */
static char *data_of(const tvm_value *value, const parameter *p, int64_t *bytes) {
  if (value->type != TVM_TENSOR && value->type != TVM_TENSOR_POINTER)
    return NULL;
  const tvm_tensor *t = (const void *)(value->text + (value->type == TVM_TENSOR) * TVM_OBJECT_HEAD);
  if (t->device != TVM_CPU || t->rank != p->rank || t->code != p->code || t->bits != p->bits ||
      t->lanes != 1)
    return NULL;
  int64_t elements = 1;
  for (int axis = t->rank - 1; axis >= 0; elements *= t->shape[axis--])
    if (t->shape[axis] != p->shape[axis] ||
        (t->strides && t->shape[axis] > 1 && t->strides[axis] != elements))
      return NULL;
  char *data = (char *)t->data + t->byte_offset;
  *bytes = elements * p->bits / 8;
  return (uintptr_t)data % (p->slot == MAX_TENSORS ? 64 : p->bits / 8) ? NULL : data;
}

static int run_task(int task, const tvm_team *team, void *argument) {
  const rlens_job *job = argument;
  for (int64_t n = task; n < job->threads; n += team->tasks)
    job->entry(job->tensors, job->packed, job->scratch + n * job->scratch_bytes,
               job->phase * job->threads + n, job->threads);
  return 0;
}

static int launch(rlens_job job) {
  int failed = 0;
  for (; job.entry && job.phase < job.phases && !failed; job.phase++)
    failed = job.threads > 1 ? __TVMBackendParallelLaunch(run_task, &job, 0)
                             : run_task(0, &(tvm_team){NULL, 1}, &job);
  return failed;
}

static const char *unmet(const requirement *r) {
  rlens_cpu_words words;
  rlens_read_cpu(words);
  while (r->complaint && (words[r->word] & r->bits) == r->bits)
    r++;
  return r->complaint;
}

static int call(const function *f, int *is_fit, const tvm_value *args, int32_t count) {
  if (!__atomic_load_n(is_fit, __ATOMIC_RELAXED) && unmet(f->requirements))
    return refuse(unmet(f->requirements));
  __atomic_store_n(is_fit, 1, __ATOMIC_RELAXED);
  if (count != f->count)
    return refuse(f->complaint);
  char *at[MAX_TENSORS + 1] = {0};
  int64_t bytes[MAX_TENSORS + 1];
  for (int n = 0; n < count; n++) {
    const parameter *p = f->parameters + n;
    char *own = at[p->slot] = data_of(args + n, p, bytes + n);
    if (!own)
      return refuse(p->complaint);
    for (int other = 0; p->is_output && other < n; other++) {
      char *theirs = at[f->parameters[other].slot];
      if (own < theirs + bytes[other] && theirs < own + bytes[n])
        return refuse("an output shares memory with another argument");
    }
  }
  int64_t scratch = f->threads * f->scratch_bytes, total = scratch + f->own_packed_bytes;
  char *memory = total ? __TVMBackendAllocWorkspace(TVM_CPU, 0, total, 1, 8) : NULL;
  if (total && !memory)
    return refuse("out of memory");
  char *packed = f->own_packed_bytes ? memory + scratch : at[MAX_TENSORS];
  rlens_job job = {f->pack, (void **)at, packed, memory, f->scratch_bytes, f->threads, f->phases};
  int failed = launch(job);
  job.entry = f->run;
  failed = failed || launch(job);
  if (memory)
    __TVMBackendFreeWorkspace(TVM_CPU, 0, memory);
  return -failed;
}

#define KERNEL extern __attribute__((visibility("hidden"))) __typeof__(*(rlens_entry)0)
#define ENTRY(name, table)                                                                         \
  __attribute__((visibility("default"))) int __tvm_ffi_##name(void *self, const tvm_value *args,   \
                                                              int32_t count, tvm_value *result) {  \
    static int is_fit;                                                                             \
    return call(&table, &is_fit, args, count);                                                     \
  }
