// What generated kernels call. It needs no header, because NVRTC comes with none.
typedef unsigned short ushort; // float16 is only ever stored, so its bits will do

#ifdef __CUDACC__
typedef long long int64_t;
#define CUDART_INF_F __int_as_float(0x7f800000)
#define HELPER static __device__ __forceinline__

HELPER float widen(ushort bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

HELPER ushort narrow(float value) {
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

// From sm_70: a warp multiplies 16x16 fragments. Each lane holds eight words of one, in an order
// that only the hardware knows.
#define EIGHT(kind, f)                                                                             \
  kind(f[0]), kind(f[1]), kind(f[2]), kind(f[3]), kind(f[4]), kind(f[5]), kind(f[6]), kind(f[7])
#define FIRST_EIGHT "{%0, %1, %2, %3, %4, %5, %6, %7}"

#define DEFINE_LOAD(side, order)                                                                   \
  HELPER void load_##side##_##order(int *f, const ushort *from, int pitch) {                       \
    asm volatile("wmma.load." #side ".sync.aligned." #order ".m16n16k16.shared.f16 " FIRST_EIGHT   \
                 ", [%8], %9;"                                                                     \
                 : EIGHT("=r", f)                                                                  \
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
  }

HELPER void store_fragment(float *to, const float *sums, int pitch) {
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%8], " FIRST_EIGHT
               ", %9;" ::EIGHT("f", sums),
               "r"(in_shared(to)), "r"(pitch)
               : "memory");
}
#endif

DEFINE_LOAD(a, row)
DEFINE_LOAD(a, col)
DEFINE_LOAD(b, row)
DEFINE_LOAD(b, col)
DEFINE_MULTIPLY(row, row)
DEFINE_MULTIPLY(row, col)
DEFINE_MULTIPLY(col, row)
DEFINE_MULTIPLY(col, col)

template <int bytes> struct bits_of;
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

HELPER float relu(float x) { return x < 0 ? 0 : x; }
HELPER float relu6(float x) { return x > 6 ? 6 : relu(x); }
HELPER float silu(float x) { return x / (1 + expf(-x)); }
HELPER float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
