/* Runs an exported model. models/codegen/driver.py includes this around its tables. It is built for
 * the plainest CPU of its architecture, so that it can tell whether the kernels may run. */
#ifndef TABLES_ARE_DEFINED

#define RLENS_LINKAGE static __attribute__((unused)) /* two models may share a program */
#include "../memory.c"
#include "../pool.c"

#include "../cpu.h"
#include "step.h"

enum { NOWHERE, WEIGHTS, ARENA, FIRST_PORT };

/* A step that touches fewer elements is not worth waking other threads for. */
#define LITTLE_WORK 8192

/* Each int but `space` is the number of one of the instance's values. */
typedef struct {
  rlens_entry entry;
  const char *name, *complaint;
  int times, sizes, work, phases;
  struct {
    int64_t offset;
    int space, shift, step;
  } places[PACKED + 1];
} call;

typedef struct {
  uint32_t word, bits;
  const char *complaint;
} requirement;

/* The model's code for one target. They come best first. */
typedef struct {
  const requirement *requirements;
  const call *calls;
  int count;
} variant;

typedef struct {
  long low, high;
  const char *complaint;
  /* The caller sets it; the same, but a state has it; it follows from the last run; a step sets it.
   */
  enum { FREE, HELD, GROWS, FOUND } role;
  int following; /* the value that it takes after a run */
} dimension;

#else

typedef void (*parallel_for)(void *context, int count, void (*task)(void *, int), void *argument);

typedef struct {
  char *memory, *scratch; /* the arena and then our own ports; each thread's scratch */
  int64_t threads;
  rlens_pool *pool;
  parallel_for borrowed;
  void *context;
  const char *weights, *unfit;
  const variant *code;
  int has_run; /* since its states were reset */
  long seed;
  long values[VALUES]; /* the dimensions, the ports' shapes, and every other size that varies */
} instance;

#define COUNT(array) (long)(sizeof array / sizeof *array)
#define EXPORTED __attribute__((visibility("default")))

static void do_nothing(void *const *t, void *packed, void *scratch, int64_t n, int64_t count) {}

static void run_borrowed(void *job, int index) { run_share(job, index); }

EXPORTED void API(destroy)(instance *self) {
  if (!self)
    return;
  if (self->pool)
    rlens_pool_destroy(self->pool);
  rlens_free(self->memory, MEMORY_BYTES);
  rlens_free(self->scratch, self->threads * THREAD_BYTES);
  free(self);
}

/* Claims all that running on that many threads needs. Returns null, or what is wrong. */
EXPORTED const char *API(set_threads)(instance *self, int threads, parallel_for borrowed,
                                      void *context) {
  if (threads < 1 || threads > RLENS_MAX_THREADS)
    return "the number of threads must be from 1 to 256";
  char *scratch = self ? rlens_alloc((size_t)threads * THREAD_BYTES) : NULL;
  if (!scratch)
    return "out of memory";
  rlens_free(self->scratch, self->threads * THREAD_BYTES);
  self->scratch = scratch, self->threads = threads;
  self->borrowed = borrowed, self->context = context;
  if (!borrowed)
    rlens_pool_run(self->pool, &(rlens_job){do_nothing, NULL, NULL, scratch, 0, threads});
  return NULL;
}

/* The results keep the shapes that they have. */
static void set_sizes(instance *self, const long *sizes) {
  long shapes[END_OF_SHAPES - RESULT_SHAPES + 1], *own = self->values + RESULT_SHAPES;
  memcpy(shapes, own, sizeof shapes - sizeof *own);
  EACH(i, DIMS) self->values[i] = sizes[i];
  work_out(self->values);
  memcpy(own, shapes, sizeof shapes - sizeof *own);
}

EXPORTED void API(reset)(instance *self) {
  if (!self)
    return;
  EACH(i, STATES * self->has_run)
  memset(self->memory + port_offsets[PORTS + i], 0, cleared_bytes[i]);
  EACH(i, DIMS) self->values[i] *= dimensions[i].role != GROWS;
  work_out(self->values);
  self->has_run = 0;
}

EXPORTED void API(set_seed)(instance *self, long seed) {
  if (self)
    self->seed = seed;
}

/* Where a state lies, for the check of a new library. */
EXPORTED void *API(state)(instance *self, int number) {
  return self->memory + port_offsets[PORTS + number];
}

/* Null when there is no memory. Otherwise `ports` gets its own arguments and results. */
EXPORTED instance *API(create)(void **ports, const void *weights) {
  instance *self = calloc(1, sizeof *self);
  if (!self || !(self->memory = rlens_alloc(MEMORY_BYTES)) || !(self->pool = rlens_pool_create()) ||
      API(set_threads)(self, 1, NULL, NULL))
    return API(destroy)(self), NULL;
  self->weights = weights;
  EACH(i, PORTS) ports[i] = self->memory + port_offsets[i];
  EACH(i, DIMS) self->values[i] = dimensions[i].high;
  API(reset)(self);
  rlens_cpu_words words;
  rlens_read_cpu(words);
  EACH(i, COUNT(variants)) {
    self->code = variants + i, self->unfit = NULL;
    for (const requirement *r = self->code->requirements; r->complaint && !self->unfit; r++)
      self->unfit = (words[r->word] & r->bits) == r->bits ? NULL : r->complaint;
    if (!self->unfit)
      break;
  }
  return self;
}

EXPORTED const long *API(values)(const instance *self) { return self ? self->values : NULL; }

/* Returns null, or what is wrong. */
EXPORTED const char *API(set_dim)(instance *self, int number, long size) {
  if (!self || number < 0 || number >= DIMS)
    return self ? "the model has no size of that name" : "out of memory";
  if (dimensions[number].role >= GROWS)
    return "that size is set by the model's runs";
  if (dimensions[number].role == HELD && self->has_run && size != self->values[number])
    return "the state has that size too; reset it first";
  if (size < dimensions[number].low || size > dimensions[number].high)
    return dimensions[number].complaint;
  self->values[number] = size;
  work_out(self->values);
  return NULL;
}

/* What a call computes; null after the last. */
EXPORTED const char *API(step)(const instance *self, int number) {
  return number < self->code->count ? self->code->calls[number].name : NULL;
}

static int fails(instance *self, void *const *ports, const call *c, long turn) {
  int fault = 0;
  long *v = self->values, threads = v[c->work] < LITTLE_WORK ? 1 : self->threads;
  void *at[SLOTS] = {[SIZES] = v + c->sizes, [FAULT] = &fault};
  EACH(i, PACKED + 1) {
    __auto_type place = c->places + i;
    char *own[] = {[WEIGHTS] = (char *)self->weights, [ARENA] = self->memory};
    int port = place->space - FIRST_PORT;
    char *start = port < 0       ? own[place->space]
                  : port < PORTS ? ports[port]
                                 : self->memory + port_offsets[port];
    at[i] = start ? start + place->offset + v[place->shift] + turn * v[place->step] : NULL;
  }
  rlens_job job = {c->entry, at, at[PACKED], self->scratch, THREAD_BYTES, threads, c->phases};
  if (self->borrowed && threads > 1)
    for (; job.phase < job.phases; job.phase++)
      self->borrowed(self->context, threads, run_borrowed, &job);
  else
    rlens_pool_run(self->pool, &job);
  return fault;
}

/* Makes the calls from `first` up to `end`, or to the last. Returns null, or what is wrong. */
EXPORTED const char *API(run)(instance *self, void *const *ports, int first, int end) {
  if (!self || self->unfit)
    return self ? self->unfit : "out of memory";
  EACH(i, PORTS) if (!ports[i]) return "a buffer is null";
  EACH(i, DIMS) if (self->values[i] > dimensions[i].high) return dimensions[i].complaint;
  work_out(self->values);
  const call *calls = self->code->calls;
  for (const call *c = calls + first; c < calls + least(end, self->code->count); c++) {
    EACH(turn, self->values[c->times]) if (fails(self, ports, c, turn)) return c->complaint;
    if (*c->complaint) /* it may have set a size */
      work_out(self->values);
  }
  if (first == 0 && end >= self->code->count) {
    long following[DIMS + 1];
    EACH(i, DIMS) following[i] = self->values[dimensions[i].following];
    set_sizes(self, following);
    self->has_run = 1, self->seed += 0x5851F42D4C957F2Dul; /* the next run draws other numbers */
  }
  return NULL;
}

#endif
