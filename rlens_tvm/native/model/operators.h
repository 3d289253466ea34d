/* What models/routines.py builds a model's untuned steps from. Sizes are constants once inlined. */
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define ENTRY(name)                                                                                \
  __attribute__((visibility("hidden"))) void name(void *const *t, void *packed, void *scratch,     \
                                                  long thread, long threads)
#define EACH(i, count) for (long i = 0; i < (count); i++)
#define SHARE(i, count)                                                                            \
  for (long i = (count) * thread / threads, i##_end = (count) * (thread + 1) / threads;            \
       i < i##_end; i++)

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
BINARY(power, __builtin_powf(x, y))
BINARY(less, x < y)
BINARY(less_equal, x <= y)
BINARY(greater, x > y)
BINARY(greater_equal, x >= y)
BINARY(equal, x == y)
BINARY(not_equal, x != y)
BINARY(logical_and, (x != 0) & (y != 0))
BINARY(logical_or, (x != 0) | (y != 0))
UNARY(logical_not, x == 0)
UNARY(number, x)
UNARY(negative, -x)
UNARY(abs, __builtin_fabsf(x))
UNARY(sqrt, __builtin_sqrtf(x))
UNARY(rsqrt, 1 / __builtin_sqrtf(x))
UNARY(floor, __builtin_floorf(x))
UNARY(ceil, __builtin_ceilf(x))
UNARY(log, __builtin_logf(x))
UNARY(log1p, __builtin_log1pf(x))
UNARY(sin, __builtin_sinf(x))
UNARY(cos, __builtin_cosf(x))
UNARY(relu, x < 0 ? 0 : x)
INLINE float op_where(float test, float x, float y) { return test != 0 ? x : y; }
INLINE float op_clip(float x, float low, float high) {
  return op_minimum(op_maximum(x, low), high);
}

/* The C library's exp, and what is built on it, would keep a loop from being vectorised. */
INLINE float op_exp(float x) {
  const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
  x = op_clip(x, -104, 89);
  float shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
  float r = x - whole * 0x1.63p-1f + whole * 2.12194440e-4f, series = 1.f / 5040;
  static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  EACH(i, 7) series = series * r + terms[i];
  /* In two halves, so that neither factor leaves the range of normal numbers. */
  int power = to_bits(shifted) - to_bits(rounder), half = power / 2;
  return series * from_bits(half + 127u << 23) * from_bits(power - half + 127u << 23);
}

INLINE float op_expm1(float x) {
  float series = x * (1 + x * (0.5f + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120)))));
  return op_abs(x) < 0.1f ? series : op_exp(x) - 1;
}

INLINE float op_tanh(float x) {
  float e = op_exp(-2 * op_abs(x));
  return op_abs(x) < 0.05f ? x * (1 - x * x / 3) : __builtin_copysignf((1 - e) / (1 + e), x);
}

/* Abramowitz and Stegun's 7.1.26, and the start of its series near 0. */
INLINE float op_erf(float x) {
  static const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                                0.254829592f};
  float t = 1 / (1 + 0.3275911f * op_abs(x)), sum = 0;
  EACH(i, 5) sum = (sum + terms[i]) * t;
  float large = __builtin_copysignf(1 - sum * op_exp(-x * x), x);
  return op_abs(x) < 0.05f ? 1.12837917f * x * (1 - x * x / 3) : large;
}

UNARY(sigmoid, 1 / (1 + op_exp(-x)))
UNARY(gelu, 0.5f * x * (1 + op_erf(0.70710678f * x)))
UNARY(gelu_tanh, (x)*op_sigmoid(1.59576912f * (x + 0.044715f * x * x * x)))

#define LANES 32 /* of partial results, so that a row's reduction is a loop of vectors */

INLINE float combine(float x, float y, int is_max) { return is_max ? op_maximum(x, y) : x + y; }
INLINE float neutral(int is_max) { return is_max ? -__builtin_inff() : 0; }

/* The maximum or the sum of a row; with `squares`, of its squared distances from `centre`. */
INLINE float fold(const float *row, long length, int is_max, int squares, float centre) {
#define TERM(i) (squares ? (row[i] - centre) * (row[i] - centre) : row[i])
  float parts[LANES], total = neutral(is_max);
  EACH(j, LANES) parts[j] = total;
  EACH(i, length / LANES) EACH(j, LANES) parts[j] = combine(parts[j], TERM(i * LANES + j), is_max);
  EACH(j, length % LANES) total = combine(total, TERM(length / LANES * LANES + j), is_max);
#pragma clang loop unroll(full)
  for (long half = length < LANES ? 0 : LANES / 2; half; half /= 2)
    EACH(j, half) parts[j] = combine(parts[j], parts[j + half], is_max);
  return combine(total, parts[0], is_max);
}

INLINE void reduce(const float *restrict in, float *restrict out, long outer, long count,
                   long inner, int is_max, long thread, long threads) {
  SHARE(o, outer) {
    const float *from = in + o * count * inner;
    float *to = out + o * inner;
    EACH(i, inner) to[i] = inner > 1 ? neutral(is_max) : fold(from, count, is_max, 0, 0);
    EACH(r, inner > 1 ? count : 0)
    EACH(i, inner) to[i] = combine(to[i], from[r * inner + i], is_max);
  }
}

INLINE void layer_norm(const float *restrict row, const float *scale, const float *shift,
                       float *restrict out, long length, float epsilon) {
  float mean = fold(row, length, 0, 0, 0) / length;
  float gain = op_rsqrt(fold(row, length, 0, 1, mean) / length + epsilon);
  EACH(i, length) out[i] = (row[i] - mean) * gain * scale[i] + shift[i];
}

typedef struct {
  long size, outputs, taps, stride, dilation, before, after;
} axis;

enum { POOL_MAX, POOL_SUM, POOL_AVG };

INLINE void pool(const float *restrict in, float *restrict out, long images, long channels,
                 axis down, axis across, int kind, int counts_padding, long thread, long threads) {
  int is_max = kind == POOL_MAX;
  SHARE(row, images * down.outputs) EACH(column, across.outputs) {
    const float *image = in + row / down.outputs * down.size * across.size * channels;
    float *pixel = out + (row * across.outputs + column) * channels, count = 0;
    EACH(c, channels) pixel[c] = neutral(is_max);
    EACH(r, down.taps) EACH(s, across.taps) {
      long y = row % down.outputs * down.stride + r * down.dilation - down.before;
      long x = column * across.stride + s * across.dilation - across.before;
      int inside = y >= 0 && y < down.size && x >= 0 && x < across.size;
      count +=
          counts_padding ? y < down.size + down.after && x < across.size + across.after : inside;
      if (inside)
        EACH(c, channels)
      pixel[c] = combine(pixel[c], image[(y * across.size + x) * channels + c], is_max);
    }
    EACH(c, kind == POOL_AVG ? channels : 0) pixel[c] /= count;
  }
}
