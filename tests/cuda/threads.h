// Lets a generated CUDA kernel run with one CPU thread for each of its own. It stands in for the
// hardware's half of prelude.cuh, and stops at any address that the hardware would refuse.
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define HELPER static inline
#define CUDART_INF_F INFINITY

struct alignas(8) uint2 {
  unsigned words[2];
};
struct alignas(16) uint4 {
  unsigned words[4];
};

static thread_local struct {
  unsigned x;
} blockIdx, threadIdx;
alignas(128) static float shared_ptr[64 << 10];
static pthread_barrier_t block_barrier, warp_barriers[32];

HELPER void require(bool holds) {
  if (!holds)
    abort();
}

HELPER float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
HELPER unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
HELPER float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
HELPER unsigned short to_float16(float x) {
  return __builtin_bit_cast(unsigned short, (_Float16)x);
}
HELPER void __syncthreads() { pthread_barrier_wait(&block_barrier); }
HELPER void sync_warp() { pthread_barrier_wait(&warp_barriers[threadIdx.x / 32]); }

HELPER float exchange(float value, int span) {
  static float offered[1024];
  offered[threadIdx.x] = value;
  sync_warp();
  value = offered[threadIdx.x ^ span];
  sync_warp();
  return value;
}

// A background copy lands as late as it may, and until then its destination holds NaN.
struct Copy {
  void *to;
  const void *from;
  int bytes, group;
};
static thread_local Copy copies[4096];
static thread_local int copy_count, closed_groups;

template <int bytes> HELPER void start_copy(void *to, const void *from, bool valid) {
  require(((uintptr_t)to | (uintptr_t)from) % bytes == 0 && bytes >= 4 && copy_count < 4096);
  copies[copy_count++] = {memset(to, 0xff, bytes), valid ? from : nullptr, bytes, closed_groups};
}

HELPER void close_copies() { closed_groups++; }

template <int still_open> HELPER void await_copies() {
  int kept = 0;
  for (Copy *c = copies; c < copies + copy_count; c++)
    if (c->group >= closed_groups - still_open)
      copies[kept++] = *c;
    else
      c->from ? memcpy(c->to, c->from, c->bytes) : memset(c->to, 0, c->bytes);
  copy_count = kept;
}

HELPER void load_lines(int *f, const void *line, int transposed) {
  static const void *offered[1024];
  offered[threadIdx.x] = line;
  sync_warp();
  const void **warp = offered + threadIdx.x / 32 * 32;
  for (int lane = threadIdx.x % 32, matrix = 0; matrix < 4; matrix++)
    for (int i = 0; i < 2; i++) {
      int row = lane / 4, column = lane % 4 * 2 + i;
      const char *from = (const char *)warp[8 * matrix + (transposed ? column : row)];
      memcpy((char *)(f + matrix) + 2 * i, from + 2 * (transposed ? row : column), 2);
    }
  sync_warp();
}
HELPER void load_matrices(int *f, const void *line) { load_lines(f, line, 0); }
HELPER void load_transposed(int *f, const void *line) { load_lines(f, line, 1); }

template <typename Element, typename Sum> HELPER void mma(Sum *c, const int *a, const int *b) {
  static Element offered[1024][6][4 / sizeof(Element)];
  memcpy(offered[threadIdx.x], a, 16), memcpy(offered[threadIdx.x][4], b, 8);
  sync_warp();
  auto *warp = offered + threadIdx.x / 32 * 32;
  for (int lane = threadIdx.x % 32, i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++)
      for (unsigned e = 0; e < 4 / sizeof(Element); e++)
        c[i] += (Sum)warp[lane / 4 * 4 + k % 4][k / 4 * 2 + i / 2][e] *
                (Sum)warp[(lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4][e];
  sync_warp();
}
#define mma_float16 mma<_Float16>
#define mma_int8 mma<signed char>

static struct {
  void (*body)(void **);
  void **parameters;
  unsigned blocks, shared_bytes;
} grid;

static void *run_thread(void *number) {
  threadIdx.x = (uintptr_t)number;
  for (blockIdx.x = 0; blockIdx.x < grid.blocks; blockIdx.x++) {
    if (!threadIdx.x)
      memset(shared_ptr, 0xff, grid.shared_bytes + 4096);
    __syncthreads();
    grid.body(grid.parameters);
    __syncthreads();
    for (int i = 0; !threadIdx.x && i < 4096; i++)
      require(((unsigned char *)shared_ptr)[grid.shared_bytes + i] == 0xff);
  }
  return nullptr;
}

static void run_grid(unsigned threads) {
  pthread_t all[1024];
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 512 << 10);
  pthread_barrier_init(&block_barrier, nullptr, threads);
  for (pthread_barrier_t &barrier : warp_barriers)
    pthread_barrier_init(&barrier, nullptr, 32);
  for (uintptr_t i = 0; i < threads; i++)
    require(!pthread_create(all + i, &small, run_thread, (void *)i));
  for (unsigned i = 0; i < threads; i++)
    pthread_join(all[i], nullptr);
}

template <typename... T> HELPER void call(void (*kernel)(T *...), void **parameters) {
  void *p[9] = {};
  for (unsigned i = 0; i < sizeof...(T); i++)
    p[i] = *(void **)parameters[i];
  ((void (*)(...))kernel)(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8]);
}

template <typename... T> constexpr unsigned count(void (*)(T *...)) { return sizeof...(T); }

#define EXPORT(name, static_bytes)                                                                 \
  extern "C" const unsigned launch_##name##_takes = count(name);                                   \
  extern "C" void launch_##name(unsigned blocks, unsigned threads, unsigned dynamic_bytes,         \
                                void **parameters) {                                               \
    grid = {[](void **p) { call(name, p); }, parameters, blocks, static_bytes + dynamic_bytes};    \
    run_grid(threads);                                                                             \
  }
