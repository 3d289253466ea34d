// What generated kernels call. It needs no header, because NVRTC comes with none.
typedef unsigned short ushort; // a narrow float is only ever stored, so its bits will do
typedef unsigned char uchar;

#ifdef __CUDACC__
typedef long long int64_t;
#define CUDART_INF_F __int_as_float(0x7f800000)
#define HELPER static __device__ __forceinline__

HELPER float from_float16(ushort bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

HELPER ushort to_float16(float value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

HELPER float exchange(float value, int span) { return __shfl_xor_sync(~0u, value, span); }
HELPER void sync_warp() { __syncwarp(); }
HELPER unsigned in_shared(const void *at) { return __cvta_generic_to_shared(at); }

// From sm_80: global to shared memory, past the registers. Bytes that are not read become zero.
template <int bytes> HELPER void start_copy(void *to, const void *from, bool valid) {
  if (bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(in_shared(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(in_shared(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(valid ? bytes : 0), "n"(bytes)
                 : "memory");
}

HELPER void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int still_open> HELPER void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(still_open) : "memory");
}

#define TWO(kind, f) kind((f)[0]), kind((f)[1])
#define FOUR(kind, f) TWO(kind, f), TWO(kind, (f) + 2)
#define EIGHT(kind, f) FOUR(kind, f), FOUR(kind, (f) + 4)
#define FIRST_EIGHT "{%0, %1, %2, %3, %4, %5, %6, %7}"

// From sm_75: four matrices of 8 lines by 16 bytes. Each lane gives the address of one line.
#define DEFINE_LDMATRIX(name, option)                                                              \
  HELPER void name(int *f, const void *line) {                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"      \
                 : FOUR("=r", f)                                                                   \
                 : "r"(in_shared(line))                                                            \
                 : "memory");                                                                      \
  }
DEFINE_LDMATRIX(load_matrices, "")
DEFINE_LDMATRIX(load_transposed, ".trans")

// A warp adds 32 bytes of the sum to 16 x 8 outputs. sm_75 takes that in smaller steps.
#define DEFINE_MMA(name, sum, kind, shape, types)                                                  \
  HELPER void name(sum *c, const int *a, const int *b) {                                           \
    asm volatile("mma.sync.aligned." shape ".row.col." types                                       \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : FOUR(kind, c)                                                                   \
                 : FOUR("r", a), TWO("r", b));                                                     \
  }
#define DEFINE_TURING_MMA(name, type)                                                              \
  HELPER void name(int *c, const int *a, const int *b) {                                           \
    _Pragma("unroll") for (int i = 0; i < 4; i++) {                                                \
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." type                                    \
                   ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};"                                          \
                   : TWO("+r", c + i % 2 * 2)                                                      \
                   : "r"(a[i]), "r"(b[i / 2]));                                                    \
    }                                                                                              \
  }
#if __CUDA_ARCH__ >= 800
DEFINE_MMA(mma_float16, float, "+f", "m16n8k16", "f32.f16.f16.f32")
DEFINE_MMA(mma_bfloat16, float, "+f", "m16n8k16", "f32.bf16.bf16.f32")
DEFINE_MMA(mma_int8, int, "+r", "m16n8k32", "s32.s8.s8.s32")
DEFINE_MMA(mma_uint8, int, "+r", "m16n8k32", "s32.u8.s8.s32")
DEFINE_MMA(mma_by_uint8, int, "+r", "m16n8k32", "s32.s8.u8.s32")
#else
DEFINE_TURING_MMA(mma_int8, "s8.s8")
DEFINE_TURING_MMA(mma_uint8, "u8.s8")
DEFINE_TURING_MMA(mma_by_uint8, "s8.u8")
HELPER void mma_float16(float *c, const int *a, const int *b) {
#pragma unroll
  for (int i = 0; i < 2; i++)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : FOUR("+f", c)
                 : TWO("r", a + 2 * i), "r"(b[i]));
}
#endif

// Volta multiplies 16 x 16 x 16 fragments, whose order in the lanes only the hardware knows.
#define DEFINE_LOAD(side, order)                                                                   \
  HELPER void load_##side##_##order(int *f, const ushort *from, int pitch) {                       \
    asm volatile("wmma.load." #side ".sync.aligned." #order ".m16n16k16.shared.f16 " FIRST_EIGHT   \
                 ", [%8], %9;"                                                                     \
                 : EIGHT("=r", f)                                                                  \
                 : "r"(in_shared(from)), "r"(pitch)                                                \
                 : "memory");                                                                      \
  }                                                                                                \
  HELPER void load_##side##_##order(int *f, const signed char *from, int pitch) {                  \
    asm volatile("wmma.load." #side ".sync.aligned." #order                                        \
                 ".m16n16k16.shared.s8 {%0, %1}, [%2], %3;"                                        \
                 : TWO("=r", f)                                                                    \
                 : "r"(in_shared(from)), "r"(pitch)                                                \
                 : "memory");                                                                      \
  }

#define DEFINE_MULTIPLY(a_order, b_order)                                                          \
  HELPER void multiply_##a_order##_##b_order(float *sums, const int *a, const int *b) {            \
    asm volatile("wmma.mma.sync.aligned." #a_order "." #b_order ".m16n16k16.f32.f32 " FIRST_EIGHT  \
                 ", {%8, %9, %10, %11, %12, %13, %14, %15}"                                        \
                 ", {%16, %17, %18, %19, %20, %21, %22, %23}, " FIRST_EIGHT ";"                    \
                 : EIGHT("+f", sums)                                                               \
                 : EIGHT("r", a), EIGHT("r", b));                                                  \
  }                                                                                                \
  HELPER void multiply_##a_order##_##b_order(int *sums, const int *a, const int *b) {              \
    asm volatile("wmma.mma.sync.aligned." #a_order "." #b_order                                    \
                 ".m16n16k16.s32.s8.s8.s32 " FIRST_EIGHT ", {%8, %9}, {%10, %11}, " FIRST_EIGHT    \
                 ";"                                                                               \
                 : EIGHT("+r", sums)                                                               \
                 : TWO("r", a), TWO("r", b));                                                      \
  }

#define DEFINE_STORE(sum, kind, type)                                                              \
  HELPER void store_fragment(sum *to, const sum *sums, int pitch) {                                \
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared." type " [%8], " FIRST_EIGHT      \
                 ", %9;" ::EIGHT(kind, sums),                                                      \
                 "r"(in_shared(to)), "r"(pitch)                                                    \
                 : "memory");                                                                      \
  }

DEFINE_LOAD(a, row)
DEFINE_LOAD(a, col)
DEFINE_LOAD(b, row)
DEFINE_LOAD(b, col)
DEFINE_MULTIPLY(row, row)
DEFINE_MULTIPLY(row, col)
DEFINE_MULTIPLY(col, row)
DEFINE_MULTIPLY(col, col)
DEFINE_STORE(float, "f", "f32")
DEFINE_STORE(int, "r", "s32")
#endif

HELPER float from_bfloat16(ushort bits) { return __uint_as_float((unsigned)bits << 16); }

HELPER ushort to_bfloat16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int bytes> struct bits_of;
template <> struct bits_of<1> {
  typedef uchar type;
};
template <> struct bits_of<2> {
  typedef ushort type;
};
template <> struct bits_of<4> {
  typedef unsigned type;
};
template <> struct bits_of<8> {
  typedef uint2 type;
};
template <> struct bits_of<16> {
  typedef uint4 type;
};

// One load and one store, aligned to their size. What is not valid is not read, and gives zeros.
template <int bytes> HELPER void move(void *to, const void *from, bool valid) {
  typename bits_of<bytes>::type bits = {};
  if (valid)
    bits = *(const typename bits_of<bytes>::type *)from;
  *(typename bits_of<bytes>::type *)to = bits;
}

HELPER int relu(int x) { return x < 0 ? 0 : x; }
HELPER float relu(float x) { return x < 0 ? 0 : x; }
HELPER float relu6(float x) { return x > 6 ? 6 : relu(x); }
HELPER float silu(float x) { return x / (1 + expf(-x)); }
HELPER float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }

HELPER int quantize(float x, int zero, int low, int high) {
  return fminf(fmaxf(rintf(x) + zero, low), high);
}
