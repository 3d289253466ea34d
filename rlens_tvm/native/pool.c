#define _GNU_SOURCE
#include "runtime.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Waking a thread takes longer than many kernels do, so a waiter spins for a moment first. */
#define SPINS 2000
#define YIELDS 1000

enum { IDLE, ASLEEP, BUSY };

typedef struct {
  _Alignas(64) atomic_int state;
  const rlens_job *job; /* null asks the worker to leave */
  int64_t index;
  int callers_cpu;
  pthread_t thread;
} worker;

struct rlens_pool {
  worker workers[RLENS_MAX_THREADS]; /* the caller is thread 0, so workers[0] is unused */
  int64_t size;
  pid_t owner; /* of the workers */
};

static void relax(long turn) {
  if (turn >= SPINS) {
    sched_yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("yield");
#endif
}

static void run_share(const rlens_job *job, int64_t index) {
  job->entry(job->tensors, job->packed, job->scratch + index * job->scratch_bytes,
             job->phase * job->threads + index, job->threads);
}

/* Linux often wakes a thread on its waker's core, and leaves the two there for many calls. */
static void leave_cpu(int cpu, int64_t threads) {
  cpu_set_t allowed, others;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < threads)
    return;
  others = allowed;
  CPU_CLR(cpu, &others);
  sched_setaffinity(0, sizeof others, &others);
  sched_setaffinity(0, sizeof allowed, &allowed);
}

static void *work(void *argument) {
  worker *self = argument;
  while (1) {
    for (long turn = 0; atomic_load(&self->state) != BUSY; turn++) {
      if (turn < SPINS + YIELDS) {
        relax(turn);
        continue;
      }
      int idle = IDLE;
      atomic_compare_exchange_strong(&self->state, &idle, ASLEEP);
      syscall(SYS_futex, &self->state, FUTEX_WAIT_PRIVATE, ASLEEP, NULL);
    }
    if (!self->job)
      return NULL;
    if (sched_getcpu() == self->callers_cpu)
      leave_cpu(self->callers_cpu, self->job->threads);
    run_share(self->job, self->index);
    atomic_store(&self->state, IDLE);
  }
}

static void hand_over(worker *to, const rlens_job *job) {
  to->job = job, to->callers_cpu = sched_getcpu();
  if (atomic_exchange(&to->state, BUSY) == ASLEEP)
    syscall(SYS_futex, &to->state, FUTEX_WAKE_PRIVATE, 1);
}

rlens_pool *rlens_pool_create(void) {
  rlens_pool *pool = aligned_alloc(64, sizeof *pool);
  if (pool) {
    memset(pool, 0, sizeof *pool);
    pool->size = 1;
  }
  return pool;
}

/* A forked child has none of its parent's workers, and starts its own. */
static void claim(rlens_pool *pool) {
  pid_t self = getpid();
  if (pool->owner != self) {
    memset(pool->workers, 0, pool->size * sizeof *pool->workers);
    pool->size = 1, pool->owner = self;
  }
}

static void run_phase(rlens_pool *pool, const rlens_job *job) {
  if (job->threads > 1)
    claim(pool);
  for (; pool->size < job->threads; pool->size++) {
    worker *next = &pool->workers[pool->size];
    next->index = pool->size;
    if (pthread_create(&next->thread, NULL, work, next) != 0)
      break;
  }
  int64_t started = pool->size < job->threads ? pool->size : job->threads;
  for (int64_t i = 1; i < started; i++)
    hand_over(&pool->workers[i], job);
  run_share(job, 0);
  for (int64_t i = started; i < job->threads; i++) /* the system refused these threads */
    run_share(job, i);
  for (int64_t i = 1; i < started; i++)
    for (long turn = 0; atomic_load(&pool->workers[i].state) == BUSY; turn++)
      relax(turn);
}

void rlens_pool_run(rlens_pool *pool, const rlens_job *job) {
  rlens_job own = *job;
  do
    run_phase(pool, &own);
  while (++own.phase < own.phases);
}

void rlens_pool_destroy(rlens_pool *pool) {
  claim(pool);
  for (int64_t i = 1; i < pool->size; i++) {
    hand_over(&pool->workers[i], NULL);
    pthread_join(pool->workers[i].thread, NULL);
  }
  free(pool);
}
