/* Runs an exported model. models/driver.py includes this around its tables. It is built for the
 * plainest CPU of its architecture, so that it can tell whether the kernels may run. */
#ifndef TABLES_ARE_DEFINED

#define RLENS_LINKAGE static __attribute__((unused)) /* two models may share a program */
#include "../memory.c"
#include "../pool.c"

#include "../cpu.h"

enum { NOWHERE, WEIGHTS, ARENA, FIRST_PORT, PACKED = 8 };

typedef struct {
  rlens_entry entry;
  struct {
    int64_t space, offset;
  } places[PACKED + 1];
} call;

typedef struct {
  uint32_t word, bits;
  const char *complaint;
} requirement;

#else

typedef void (*parallel_for)(void *context, int count, void (*task)(void *, int), void *argument);

typedef struct {
  char *memory, *scratch; /* the arena and then our own ports; each thread's scratch */
  int64_t threads;
  rlens_pool *pool;
  parallel_for borrowed;
  void *context;
  const char *unfit;
} instance;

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

/* Null when there is no memory. Otherwise `ports` gets its own arguments and results. */
EXPORTED instance *API(create)(void **ports) {
  instance *self = calloc(1, sizeof *self);
  if (!self || !(self->memory = rlens_alloc(MEMORY_BYTES)) || !(self->pool = rlens_pool_create()) ||
      API(set_threads)(self, 1, NULL, NULL))
    return API(destroy)(self), NULL;
  for (size_t i = 0; i < sizeof port_offsets / sizeof *port_offsets; i++)
    ports[i] = self->memory + port_offsets[i];
  rlens_cpu_words words;
  rlens_read_cpu(words);
  for (const requirement *r = requirements; r->complaint && !self->unfit; r++)
    self->unfit = (words[r->word] & r->bits) == r->bits ? NULL : r->complaint;
  return self;
}

/* Makes the calls from `first` up to `end`. Returns null, or what is wrong. */
EXPORTED const char *API(run)(instance *self, void *const *ports, int first, int end) {
  if (!self || self->unfit)
    return self ? self->unfit : "out of memory";
  for (size_t i = 0; i < sizeof port_offsets / sizeof *port_offsets; i++)
    if (!ports[i])
      return "an argument's buffer is null";
  for (const call *c = calls + first; c < calls + end; c++) {
    void *at[PACKED + 1];
    for (int i = 0; i <= PACKED; i++) {
      int64_t space = c->places[i].space;
      char *own[] = {[WEIGHTS] = (char *)weights, [ARENA] = self->memory};
      char *start = space < FIRST_PORT ? own[space] : ports[space - FIRST_PORT];
      at[i] = start ? start + c->places[i].offset : NULL;
    }
    rlens_job job = {c->entry, at, at[PACKED], self->scratch, THREAD_BYTES, self->threads};
    if (self->borrowed)
      self->borrowed(self->context, self->threads, run_borrowed, &job);
    else
      rlens_pool_run(self->pool, &job);
  }
  return NULL;
}

#endif
