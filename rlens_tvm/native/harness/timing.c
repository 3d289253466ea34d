/* Times a candidate against a baseline: one process, the same tensors, equal counts, ABBA order. */
#include "../cpu.h"
#include "modes.h"

#include <alloca.h>
#include <math.h>

#define MAX_ROUNDS 400
#define SAMPLE_SECONDS 200e-6
#define SHORTEST_SECONDS 20e-9 /* a coarse clock may read 0 for one call */
#define WARM_UP_SECONDS 3e-3
#define GPU_WARM_UP_SECONDS 60e-3 /* its clocks are slow to rise after a rest of that long */
/* A call longer than this outlasts whatever the other kernel left in the caches. */
#define LONG_CALL_SECONDS 10e-3
/* Larger weights fit no core's own cache wherever they lie, and are slow to pack again. */
#define SHARED_BYTES (4 << 20)

typedef struct {
  rlens_pool *pool;
  rlens_job pack, run;
  const request *request;
  size_t packed_bytes;
  void *const *originals; /* of the arrays that are updated in place; null if there are none */
  int pack_each_call, pack_each_turn;
} subject;

typedef struct {
  double seconds, cycles;
} reading;

/* Not a number if the system has taken the counter away. */
static double read_cycles(int counter) {
  uint64_t cycles = 0;
  if (counter >= 0 && read(counter, &cycles, sizeof cycles) != sizeof cycles)
    return NAN;
  return cycles;
}

/* The core's clock rate, from a chain of dependent one-cycle additions. The addend is a register
 * because recent Intel cores fold chains of immediate additions away. */
static double estimate_hertz(void) {
  enum { TURNS = 400, ADDS = 100 };
  double best = 0;
  for (int attempt = 0; attempt < 3; attempt++) {
    uint64_t sum = 0, addend = 3;
    double start = rlens_now();
    for (int turn = 0; turn < TURNS; turn++)
#if defined(__x86_64__)
      __asm__ volatile(".rept %c2\nadd %1, %0\n.endr" : "+r"(sum) : "r"(addend), "i"(ADDS) : "cc");
#else
      __asm__ volatile(".rept %c2\nadd %0, %0, %1\n.endr" : "+r"(sum) : "r"(addend), "i"(ADDS));
#endif
    double hertz = TURNS * ADDS / (rlens_now() - start);
    best = hertz > best ? hertz : best;
  }
  return best;
}

static void launch(const subject *s, const rlens_job *job) {
  if (s->request->on_gpu)
    rlens_gpu_launch(job);
  else
    rlens_pool_run(s->pool, job);
}

static void call(const subject *s) {
  if (s->pack_each_call)
    launch(s, &s->pack);
  launch(s, &s->run);
}

/* Out of every cache, to main memory. */
static void evict(const char *data, size_t bytes) {
#if defined(__x86_64__)
  static unsigned asked, features, unused;
  if (!asked++)
    __get_cpuid_count(7, 0, &unused, &features, &unused, &unused);
  for (const char *line = data; line < data + bytes; line += 64)
    if (features & bit_CLFLUSHOPT)
      __asm__ volatile("clflushopt %0" ::"m"(*line));
    else
      __asm__ volatile("clflush %0" ::"m"(*line));
  __asm__ volatile("mfence" ::: "memory");
#else
  for (const char *line = data; line < data + bytes; line += 64)
    __asm__ volatile("dc civac, %0" ::"r"(line));
  __asm__ volatile("dsb ish" ::: "memory");
#endif
}

/* Every call meets the same data in the same place. Putting it back is not timed. */
static reading repeat(const subject *s, int64_t calls, int counter) {
  static const subject *last;
  if (s != last && s->pack_each_turn)
    launch(s, &s->pack);
  last = s;
  if (s->request->on_gpu)
    return (reading){
        rlens_gpu_time(s->request, s->pack_each_call ? &s->pack : NULL, &s->run, calls), 0};
  reading total = {0, 0};
  int64_t together = s->originals || s->request->cold_weights ? 1 : calls;
  for (int64_t done = 0; done < calls; done += together) {
    for (int i = 0; s->originals && i < s->request->tensor_count; i++)
      if (s->originals[i])
        memcpy(s->run.tensors[i], s->originals[i], size_of(&s->request->tensors[i]));
    if (s->request->cold_weights && !s->pack_each_call && s->packed_bytes)
      evict(s->run.packed, s->packed_bytes);
    else if (s->request->cold_weights)
      evict(s->run.tensors[1], size_of(&s->request->tensors[1]));
    double cycles = read_cycles(counter), start = rlens_now();
    for (int64_t turn = 0; turn < together; turn++)
      call(s);
    total.seconds += rlens_now() - start;
    double counted = read_cycles(counter) - cycles;
    total.cycles += counted > 0 ? counted : NAN;
  }
  return total;
}

__attribute__((noinline)) static reading sample(const subject *s, int64_t calls, int warm,
                                                int counter, size_t stack_offset) {
  volatile char *shift = alloca(stack_offset + 1);
  shift[0] = 0;
  repeat(s, warm, -1);
  reading total = repeat(s, calls, counter);
  return (reading){total.seconds / calls, total.cycles / calls};
}

/* A kernel's arrays are placed as NumPy places a large one, 16 bytes past a cache line, so that
 * schedules are chosen for the arrays that users have. A function's are aligned and staggered. */
static void *place(const request *r, int index) {
  size_t bytes = size_of(&r->tensors[index]);
  size_t offset = r->alignment > 1 ? 9 * index * r->alignment : 16;
  rlens_shuffle_addresses();
  char *map =
      mmap(NULL, bytes + offset, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  rlens_need(map == MAP_FAILED ? NULL : map);
  if (bytes >= 4 << 20)
    madvise(map, bytes, MADV_HUGEPAGE);
  memset(map + offset, 0, bytes);
  if (r->tensors[index].is_read)
    rlens_fill_input(r, index, map + offset);
  return map + offset;
}

typedef struct {
  reading kernels[2];
  double hertz;
} round_readings;

/* A counter that missed one sample is believed for none. */
static void print_rounds(const request *r, const round_readings *rounds, int count, int counter,
                         const char *changed, FILE *reply) {
  int counted = counter >= 0;
  for (int n = 0; n < count; n++)
    counted &= !isnan(rounds[n].kernels[0].cycles + rounds[n].kernels[1].cycles);
  const char *clock = r->on_gpu ? "cuda_events" : counted ? "pmu_cycles" : "estimated_cycles";
  fprintf(reply, "{\"clock\": \"%s\", \"counter_failed\": %d, \"changed\": \"%s\", \"rounds\": [",
          clock, counter >= 0 && !counted, changed);
  for (int n = 0; n < count; n++)
    for (int i = 0; i < 2; i++) {
      reading own = rounds[n].kernels[i];
      double cycles = counted ? own.cycles : own.seconds * rounds[n].hertz;
      /* Integers, because %f follows the server's locale. */
      const char *before = i ? "," : n ? "],[" : "[";
      fprintf(reply, "%s%lld,%lld", before, (long long)(own.seconds * 1e12),
              (long long)(cycles * 1e3));
    }
  fprintf(reply, "]]}");
}

void rlens_time(const request *r, const kernel k[2], FILE *reply) {
  static double last_busy;
  double began = rlens_now();
  void *tensors[MAX_TENSORS], *originals[MAX_TENSORS] = {0};
  int in_place = 0;
  if (r->on_gpu)
    rlens_gpu_tensors(r, tensors);
  for (int i = 0; !r->on_gpu && i < r->tensor_count; i++) {
    tensors[i] = place(r, i);
    if (r->tensors[i].is_read && r->tensors[i].is_written) {
      originals[i] = place(r, i);
      in_place = 1;
    }
  }
  rlens_pool *pool = r->on_gpu ? NULL : rlens_need(rlens_pool_create());
  /* Which physical pages a buffer gets can change a kernel's speed by 20%, so both use the same. */
  size_t scratch_bytes = MAX(r->kernels[0].scratch_bytes, r->kernels[1].scratch_bytes) * r->threads;
  size_t packed_bytes = MAX(r->kernels[0].packed_bytes, r->kernels[1].packed_bytes);
  char *scratch = r->on_gpu ? rlens_gpu_temporary(scratch_bytes)
                            : memset(rlens_need(rlens_alloc(scratch_bytes)), 0, scratch_bytes);
  int shared = !r->fixed_weights || packed_bytes <= SHARED_BYTES;
  void *packed = NULL;
  subject s[2];
  double longest = SHORTEST_SECONDS;
  for (int i = 0; i < 2; i++) {
    const kernel_spec *spec = &r->kernels[i];
    if (!packed || !shared)
      packed =
          r->on_gpu ? rlens_gpu_temporary(packed_bytes) : rlens_need(rlens_alloc(packed_bytes));
    rlens_job job = {k[i].pack,           tensors,    packed,      scratch,
                     spec->scratch_bytes, r->threads, spec->phases};
    int packs = spec->packed_bytes > 0, fixed = r->fixed_weights;
    s[i] = (subject){pool, job, job, r, spec->packed_bytes, in_place ? originals : NULL};
    s[i].pack_each_call = packs && !fixed;
    s[i].pack_each_turn = packs && fixed && shared;
    s[i].run.entry = k[i].run;
    if (packs)
      launch(&s[i], &job);
    if (r->on_gpu)
      repeat(&s[i], 1, -1); /* the first launch loads the code, and may compile it */
    double start = rlens_now(), seconds;
    int has_rested = r->on_gpu && start - last_busy > GPU_WARM_UP_SECONDS;
    do /* nor is a first call on a CPU ever a sample */
      seconds = sample(&s[i], 1, 0, -1, 0).seconds;
    while (rlens_now() - start < (has_rested ? GPU_WARM_UP_SECONDS : WARM_UP_SECONDS));
    last_busy = rlens_now();
    longest = MAX(seconds, longest);
  }

  int64_t calls = SAMPLE_SECONDS / longest + 1;
  int warm = longest < LONG_CALL_SECONDS, round = 0;
  /* A counter sees only this thread, and so would reward a schedule that gives it no work. */
  int counter = r->on_gpu || r->threads > 1 ? -1 : rlens_open_cycle_counter();
  size_t stack_pages = rlens_shuffle_addresses() % 16;
  round_readings rounds[MAX_ROUNDS];
  const char *changed = "";
  rlens_changed_clock();
  double start = rlens_now();
  for (int enough = 0; !enough; round++) {
    size_t offset = stack_pages * 4096 + (round + r->seed) * 17 % 256 * 16;
    /* The inner pair runs back to back, so the kernels take turns at being it. */
    int outer = round % 2, inner = 1 - outer;
    reading first[2], second[2];
    first[outer] = sample(&s[outer], calls, warm && round == 0, counter, offset);
    first[inner] = sample(&s[inner], calls, warm, counter, offset);
    second[inner] = sample(&s[inner], calls, 0, counter, offset);
    second[outer] = sample(&s[outer], calls, warm, counter, offset);
    if (warm) /* the next round opens with the other kernel */
      repeat(&s[inner], 1, -1);
    changed = *changed ? changed : rlens_changed_clock();
    rounds[round].hertz = r->on_gpu ? 0 : estimate_hertz();
    for (int i = 0; i < 2; i++)
      rounds[round].kernels[i] = (reading){(first[i].seconds + second[i].seconds) / 2,
                                           (first[i].cycles + second[i].cycles) / 2};
    double spent = rlens_now() - start, next = spent / (round + 1);
    enough = round + 1 >= r->min_rounds && (spent + next) * 1e6 > r->budget_us;
    enough |= round + 1 == MAX_ROUNDS || (rlens_now() - began + 2 * next) * 1e3 > r->limit_ms;
  }
  last_busy = rlens_now();
  print_rounds(r, rounds, round, counter, changed, reply);
}
