/* A function for each element-wise operator: op_ for floats, and int_ for integers and truths. */
#pragma once

#include "step.h"

INLINE float from_bits(unsigned bits) {
  return (union {
           unsigned u;
           float f;
         }){bits}
      .f;
}
INLINE int to_bits(float value) {
  return (union {
           float f;
           int i;
         }){value}
      .i;
}

#define UNARY(name, result)                                                                        \
  INLINE float op_##name(float x) { return result; }
#define BINARY(name, result)                                                                       \
  INLINE float op_##name(float x, float y) { return result; }

BINARY(add, x + y)
BINARY(subtract, x - y)
BINARY(multiply, (x) * (y))
BINARY(divide, x / y)
BINARY(maximum, (x > y) | (x != x) ? x : y) /* a NaN wins, as in torch */
BINARY(minimum, (x < y) | (x != x) ? x : y)
BINARY(larger, x > y ? x : y) /* as in TVM, which keeps a NaN only in second place */
BINARY(smaller, x < y ? x : y)
BINARY(copysign, __builtin_copysignf(x, y))
BINARY(hypot, __builtin_hypotf(x, y))
BINARY(power, __builtin_powf(x, y))
BINARY(less, x < y)
BINARY(less_equal, x <= y)
BINARY(greater, x > y)
BINARY(greater_equal, x >= y)
BINARY(equal, x == y)
BINARY(not_equal, x != y)
BINARY(atan2, __builtin_atan2f(x, y))
BINARY(fmod, __builtin_fmodf(x, y))
BINARY(trunc_divide, __builtin_truncf(x / y))
UNARY(negative, -x)
UNARY(abs, __builtin_fabsf(x))
UNARY(sqrt, __builtin_sqrtf(x))
UNARY(rsqrt, 1 / __builtin_sqrtf(x))
UNARY(floor, __builtin_floorf(x))
UNARY(ceil, __builtin_ceilf(x))
UNARY(trunc, __builtin_truncf(x))
UNARY(round, __builtin_rintf(x))
UNARY(sign, (x > 0) - (x < 0))
#define FROM_LIBC(name) UNARY(name, __builtin_##name##f(x))
FROM_LIBC(asin)
FROM_LIBC(acos)
FROM_LIBC(atan)
FROM_LIBC(sinh)
FROM_LIBC(cosh)
FROM_LIBC(asinh)
FROM_LIBC(acosh)
FROM_LIBC(atanh)
UNARY(relu, x < 0 ? 0 : x)
INLINE float op_multiply_add(float x, float y, float z) { return x * y + z; }
INLINE double op_wide_multiply(double x, double y) { return x * y; }
INLINE float op_where(int test, float x, float y) { return test ? x : y; }
INLINE float op_clip(float x, float low, float high) {
  return op_minimum(op_maximum(x, low), high);
}

/* The C library's exp, and what is built on it, would keep a loop from being vectorised. */
INLINE float op_exp(float x) {
  const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
  x = op_smaller(89, op_larger(-104, x));
  float shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
  float r = x - whole * 0x1.63p-1f + whole * 2.12194440e-4f, z = r * r; /* then a minimax fit */
  float high = 0.0416683898f + r * 0.00836873527f + z * 0.00138145606f;
  float series = 1 + (r + z * (0.499999934f + r * 0.166665205f + z * high));
  /* In two halves, so that neither factor leaves the range of normal numbers. */
  unsigned both = to_bits(shifted) - to_bits(rounder) + 254u, half = both >> 1;
  return series * from_bits(half << 23) * from_bits(both - half << 23);
}

/* For x = m 2^n with m near 1, log m = 2 atanh((m - 1) / (m + 1)). */
INLINE float op_log(float x) {
  int is_tiny = x < 0x1p-126f, bits = to_bits(is_tiny ? x * 0x1p24f : x);
  int power = (int)(bits - 0x3F3504F3u) >> 23;
  float f = from_bits(bits - power * 0x800000u) - 1, s = f / (2 + f), z = s * s;
  float tail = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
  float n = power - 24 * is_tiny,
        value = n * 0x1.63p-1f + (f - s * (f - tail) - n * 2.12194440e-4f);
  value = x < __builtin_inff() ? value : x;
  return x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : value;
}

/* The quotient makes up for the rounding of 1 + x. */
INLINE float op_log1p(float x) {
  float sum = 1 + x, mended = op_log(sum) * (x / (sum - 1));
  return (sum == 1) | (x == __builtin_inff()) ? x : mended;
}

INLINE float op_expm1(float x) {
  float series = x * (1 + x * (0.5f + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120)))));
  return op_abs(x) < 0.1f ? series : op_exp(x) - 1;
}

INLINE float op_tanh(float x) {
  float e = op_exp(-2 * op_abs(x));
  return op_abs(x) < 0.05f ? x * (1 - x * x / 3) : __builtin_copysignf((1 - e) / (1 + e), x);
}

/* A minimax fit. Beyond its range the result is exactly 1, so that GELU's tail is 0. */
INLINE float op_erf(float x) {
  static const float above[] = {2.05008173e-06f, 0.000284883847f, 0.00376566017f,
                                0.0527488576f,   0.190407453f,    1.12837915f};
  static const float below[] = {3.80917161e-05f, 0.00116254626f, 0.0149693032f,
                                0.114109523f,    0.502076952f,   1};
  float z = x * x, p = *above, q = *below;
  EACH(i, 5) p = p * z + above[i + 1], q = q * z + below[i + 1];
  float size = op_abs(x) > 3.9f ? 1 : op_smaller(1, op_abs(x) * p / q);
  return __builtin_copysignf(size, x);
}

#if defined(__SSE4_1__) || defined(__aarch64__)
/* An angle in turns, from -1/2 to 1/2. 1 / 2 pi is cut into parts whose products with a float are
 * exact, so whole turns drop out however large it is. */
INLINE double turns(double x) {
#define PART(c) (x * c - __builtin_rint(x * c))
  double sum = PART(0x1.45f306dp-3) + PART(0x1.9391054p-32) + PART(0x1.4fe13abp-61) +
               PART(0x1.d1f534dp-90) + PART(0x1.b81b6c5p-119) + x * 0x1.5993c439041fep-150;
  return sum - __builtin_rint(sum);
}

/* A minimax fit, for up to a quarter of a turn. */
INLINE double sine(double t) {
  double z = t * t, high = 81.60223151 + z * (-76.574997614 + z * 39.710955272);
  return t * (6.2831852738 + z * (-41.341677483 + z * high));
}

INLINE float op_sin(float x) {
  double t = turns(x), size = __builtin_fabs(t);
  return x == 0 ? x : sine(size > 0.25 ? __builtin_copysign(0.5, t) - t : t);
}
UNARY(cos, sine(0.25 - __builtin_fabs(turns(x))))
#else /* where rounding to a whole number is itself a call */
FROM_LIBC(sin)
FROM_LIBC(cos)
#endif
UNARY(tan, op_sin(x) / op_cos(x))

UNARY(sigmoid, 1 / (1 + op_exp(-x)))
UNARY(gelu, 0.5f * x * (1 + op_erf(0.70710678f * x)))
UNARY(gelu_tanh, (x)*op_sigmoid(1.59576912f * (x + 0.044715f * x * x * x)))

UNARY(silu, (x)*op_sigmoid(x))

/* With the divisor's sign, and the quotient that goes with that, as Python has them. */
INLINE float op_remainder(float x, float y) {
  float left = op_fmod(x, y);
  return left != 0 && (left < 0) != (y < 0) ? left + y : left;
}

INLINE float op_floor_divide(float x, float y) {
  float left = op_fmod(x, y), whole = (x - left) / y - (left != 0 && (left < 0) != (y < 0));
  float below = op_floor(whole);
  return y == 0       ? x / y
         : whole == 0 ? __builtin_copysignf(0, x / y)
                      : below + (whole - below > 0.5f);
}

/* A NaN gives the lowest value. The low bits of what is returned are the result. */
INLINE int quantize(float x, float scale, float zero, float low, float high) {
  float steps = x / scale;
  steps = steps > low - zero ? steps : low - zero;
  return to_bits((steps < high - zero ? steps : high - zero) + 0x1.8p23f) + (int)zero;
}
#define op_quantize_uint8(...) quantize(__VA_ARGS__, 0, 255)
#define op_quantize_int8(...) quantize(__VA_ARGS__, -128, 127)
#define op_quantize_int16(...) quantize(__VA_ARGS__, -32768, 32767)
INLINE float op_dequantize(int x, float scale, int zero) { return (int)(x + 0u - zero) * scale; }

/* C leaves it undefined for a float that does not fit. */
INLINE long to_integer(float x) { return op_abs(x) < 0x1p63f ? (long)x : -__LONG_MAX__ - 1; }

INLINE unsigned short to_bfloat16(float x) {
  unsigned bits = to_bits(x);
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

#if defined(__F16C__) || defined(__aarch64__)
typedef _Float16 half;
INLINE float from_half(half x) { return x; }
INLINE half to_half(float x) { return x; }
#else
typedef unsigned short half;
INLINE float from_half(half x) {
  unsigned size = (x & 0x7FFFu) << 13;
  float value = size < 0x0F800000 ? from_bits(size) * 0x1p112f : from_bits(size | 0x7F800000);
  return x >> 15 ? -value : value;
}
INLINE half to_half(float x) {
  unsigned size = to_bits(x) & 0x7FFFFFFF, sign = to_bits(x) >> 16 & 0x8000;
  if (size >= 0x47800000)
    return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
  if (size < 0x38800000) /* the sum rounds it to a multiple of 2^-24 */
    return sign | (to_bits(from_bits(size) + 0.5f) - to_bits(0.5f));
  return sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
}
#endif
UNARY(through_half, from_half(to_half(x)))

/* Integers wrap round. The caller narrows a result to its own type. */
#define INT_UNARY(name, result)                                                                    \
  INLINE long int_##name(long x) { return result; }
#define INT_BINARY(name, result)                                                                   \
  INLINE long int_##name(long x, long y) { return result; }

INT_BINARY(add, x + 0ul + y)
INT_BINARY(subtract, x + 0ul - y)
INT_BINARY(multiply, x * 1ul * y)
INT_BINARY(maximum, most(x, y))
INT_BINARY(minimum, least(x, y))
INT_BINARY(trunc_divide, y == -1 ? 0ul - x : x / y)
INT_BINARY(fmod, y == -1 ? 0 : x % y)
INT_BINARY(floor_divide, int_trunc_divide(x, y) - (int_fmod(x, y) && (x < 0) != (y < 0)))
INT_BINARY(remainder, int_subtract(x, int_multiply(int_floor_divide(x, y), y)))
INT_BINARY(less, x < y)
INT_BINARY(less_equal, x <= y)
INT_BINARY(greater, x > y)
INT_BINARY(greater_equal, x >= y)
INT_BINARY(equal, x == y)
INT_BINARY(not_equal, x != y)
INT_BINARY(logical_and, (x != 0) & (y != 0))
INT_BINARY(logical_or, (x | y) != 0)
INT_BINARY(bitwise_and, (x) & (y))
INT_BINARY(bitwise_or, x | y)
INT_BINARY(bitwise_xor, x ^ y)
INT_BINARY(bitwise_left_shift, y + 0ul < 64 ? (x + 0ul) << y : 0)
INT_BINARY(bitwise_right_shift, x >> (y + 0ul < 64 ? y : 63))
INT_UNARY(logical_not, !x)
INT_UNARY(bitwise_not, ~x)
INT_UNARY(negative, 0ul - x)
INT_UNARY(abs, x < 0 ? 0ul - x : x)
INT_UNARY(sign, (x > 0) - (x < 0))
INT_UNARY(relu, most(x, 0))
INT_UNARY(floor, x)
INT_UNARY(ceil, x)
INT_UNARY(trunc, x)
INT_UNARY(round, x)
INLINE long int_where(int test, long x, long y) { return test ? x : y; }

INLINE long int_power(long x, long y) {
  unsigned long result = y >= 0 || x == 1 || x == -1, base = x;
  for (unsigned long left = y; left; left /= 2, base *= base)
    result *= left % 2 ? base : 1;
  return result;
}

/* Each of these two tells the driver of a value that no later step may use. */
INLINE long checked(long value, int is_good, int *fault) {
  if (!is_good)
    __atomic_store_n(fault, 1, __ATOMIC_RELAXED);
  return value;
}
INLINE long position(long x, long size, long wraps, int *fault) {
  return checked(x < 0 ? x + size : x, x >= -size * wraps && x < size, fault);
}
#define int_index(...) position(__VA_ARGS__, fault)
#define int_nonzero(x) checked(x, (x) != 0, fault)
