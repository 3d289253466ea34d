/* What the lowerings in models/operators/ build untuned steps from. Fixed sizes are inlined. */
#pragma once

#include "elementwise.h"

#define ENTRY(name)                                                                                \
  __attribute__((visibility("hidden"))) void name(void *const *t, void *packed, void *scratch,     \
                                                  long thread, long threads)
#define SHARE(i, count)                                                                            \
  for (long i = (count) * thread / threads, i##_end = (count) * (thread + 1) / threads;            \
       i < i##_end; i++)
/* This thread's part of an axis, as `from` and `to`. The last whole grain takes what is left over.
 */
#define SHARE_RANGE(length, grain)                                                                 \
  long grains = most(1, (length) / (grain)), end = grains * (thread + 1) / threads;                \
  long from = grains * thread / threads * (grain), to = end < grains ? end * (grain) : (length)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(count) PRAGMA(clang loop unroll_count(count) vectorize(disable))
#define INDEPENDENT(i, count) PRAGMA(clang loop vectorize(assume_safety)) EACH(i, count)
#define VECTOR(i, lanes)                                                                           \
  PRAGMA(clang loop vectorize(assume_safety) vectorize_width(lanes) interleave_count(1)            \
             unroll(disable))                                                                      \
  EACH(i, lanes)
#define THREADS long thread, long threads
#define STEP_PARAMETERS const long *restrict d, int *fault, THREADS
#define STEP_ARGUMENTS t[SIZES], t[FAULT], thread, threads

#define LANES 32 /* of partial results, so that a row's reduction is a loop of vectors */

enum { MAX, MIN, SUM, AVG };

INLINE float combine(float x, float y, int kind) {
  return kind == MAX ? op_maximum(x, y) : kind == MIN ? op_minimum(x, y) : x + y;
}
INLINE float neutral(int kind) {
  return kind > MIN ? 0 : (kind == MAX ? -1 : 1) * __builtin_inff();
}

/* A float stops growing, or drifts, in a long sum. So it takes only this many terms, and such runs
 * are added in a double. */
#define RUN 32

/* Combines a row's distances from `centre`, or their squares. */
INLINE float fold_run(const float *row, long length, int kind, int squares, float centre) {
#define TERM(i) (squares ? (row[i] - centre) * (row[i] - centre) : row[i] - centre)
  float parts[LANES], total = neutral(kind);
  EACH(j, LANES) parts[j] = total;
  EACH(i, length / LANES) EACH(j, LANES) parts[j] = combine(parts[j], TERM(i * LANES + j), kind);
  EACH(j, length % LANES) total = combine(total, TERM(length / LANES * LANES + j), kind);
#pragma clang loop unroll(full)
  for (long half = length < LANES ? 0 : LANES / 2; half; half /= 2)
    EACH(j, half) parts[j] = combine(parts[j], parts[j + half], kind);
  return combine(total, parts[0], kind);
}

INLINE float fold(const float *row, long length, int kind, int squares, float centre) {
  const long run = RUN * LANES;
  if (kind < SUM || length <= 4 * run)
    return fold_run(row, length, kind, squares, centre);
  double parts[LANES] = {0},
         total = fold_run(row + length / run * run, length % run, SUM, squares, centre);
  for (long left = length / run; left; left--, row += run) {
    float own[LANES] = {0};
    EACH(i, RUN) EACH(j, LANES) own[j] += TERM(i * LANES + j);
    EACH(j, LANES) parts[j] += own[j];
  }
  EACH(j, LANES) total += parts[j];
  return total;
}

/* It is exact where all values are equal, and a NaN where the first is infinite. */
INLINE float centre_of(const float *row, long length) {
  float first = length ? *row : 0;
  return first + fold(row, length, SUM, 0, first) / length;
}

#define STRIP 256 /* columns at a time */

/* Running sums or products. They are kept in doubles, as in torch. */
#define JOIN(a, b) (multiplies ? (a) * (b) : (a) + (b))

/* Four at a time. */
INLINE void scan_row(const float *restrict from, float *restrict to, long count, int multiplies) {
  typedef float floats __attribute__((ext_vector_type(4), aligned(4)));
  typedef double doubles __attribute__((ext_vector_type(4)));
  doubles none = (double)multiplies, total = none;
  for (long left = count / 4; left; left--, from += 4, to += 4) {
    doubles run = __builtin_convertvector(*(const floats *)from, doubles);
    run = JOIN(run, __builtin_shufflevector(none, run, 0, 4, 2, 6));
    run = JOIN(run, __builtin_shufflevector(none, run, 0, 1, 5, 5));
    *(floats *)to = __builtin_convertvector(JOIN(total, run), floats);
    total = JOIN(total, run.wwww);
  }
  EACH(r, count % 4) to[r] = total.x = JOIN(total.x, from[r]);
}

INLINE void scan(const float *restrict in, float *restrict out, long outer, long count, long inner,
                 int multiplies, THREADS) {
  long strip = 4 * STRIP, strips = (inner + strip - 1) / strip;
  SHARE(task, outer * strips) {
    long first = task % strips * strip, at = task / strips * count * inner + first;
    if (inner == 1) {
      scan_row(in + at, out + at, count, multiplies);
      continue;
    }
    long width = least(strip, inner - first);
    double totals[4 * STRIP];
    EACH(i, width) totals[i] = multiplies;
    for (long left = count; left; left--, at += inner)
      EACH(i, width) out[at + i] = totals[i] = JOIN(totals[i], in[at + i]);
  }
}

INLINE void value_range(const float *restrict in, float *restrict out, long count, THREADS) {
  float low[LANES] = {0}, high[LANES] = {0};
#define WIDEN(j, x) low[j] = x < low[j] ? x : low[j], high[j] = x > high[j] ? x : high[j]
  if (thread)
    return;
  EACH(i, count / LANES) EACH(j, LANES) WIDEN(j, in[i * LANES + j]);
  out[0] = fold(low, LANES, MIN, 0, 0), out[1] = fold(high, LANES, MAX, 0, 0);
  for (const float *x = in + count / LANES * LANES; x < in + count; x++)
    out[0] = *x < out[0] ? *x : out[0], out[1] = *x > out[1] ? *x : out[1];
}

INLINE void layer_norm(const float *restrict in, const float *scale, const float *shift,
                       float *restrict out, long rows, long length, float epsilon, THREADS) {
  SHARE(r, rows) {
    const float *row = in + r * length;
    float mean = centre_of(row, length);
    float gain = op_rsqrt(fold(row, length, SUM, 1, mean) / length + epsilon);
#define NORMED(i) out[r * length + i] = (row[i] - mean) * gain * scale[i] + shift[i]
    EACH(line, length / 16) { /* the next row arrives while this one leaves */
      __builtin_prefetch(row + length + 16 * line),
          __builtin_prefetch(out + (r + 1) * length + 16 * line);
      EACH(j, 16) NORMED(16 * line + j);
    }
    EACH(j, length % 16) NORMED(length / 16 * 16 + j);
  }
}

INLINE void softmax(const float *restrict in, float *restrict out, long rows, long length,
                    THREADS) {
  SHARE(r, rows) {
    float top = fold(in + r * length, length, MAX, 0, 0), *row = out + r * length;
    EACH(i, length) row[i] = op_exp(in[r * length + i] - top);
    float gain = 1 / fold(row, length, SUM, 0, 0);
    EACH(i, length) row[i] *= gain;
  }
}

INLINE void plain_matmul(const float *a, const float *b, float *restrict out, long batch, long m,
                         long n, long k, THREADS) {
  SHARE(row, batch * m) {
    for (long first = 0; first < n; first += STRIP) {
      long width = least(STRIP, n - first);
      float part[STRIP];
      double totals[STRIP];
      EACH(j, width) totals[j] = part[j] = 0;
      EACH(i, k) {
        EACH(j, width) part[j] += a[row * k + i] * b[(row / m * k + i) * n + first + j];
        if (i % (8 * RUN) == 8 * RUN - 1)
          EACH(j, width) totals[j] += part[j], part[j] = 0;
      }
      EACH(j, width) out[row * n + first + j] = totals[j] + part[j];
    }
  }
}

/* Keys that order as their values do, with a NaN as the largest float. */
INLINE int key_of_float(float x) {
  int bits = to_bits(x + 0);
  return x != x ? __INT_MAX__ : bits ^ (bits >> 31 & __INT_MAX__);
}

/* The positions of a row's first `count` values in order. They are kept in a heap whose root is the
 * last of them, and a value that cannot pass that costs one comparison, in a vector. An item of the
 * heap ranks as a number, which for floats holds the key as well as the position. */
#define DEFINE_TOP(name, type, key, item_of, rank_of)                                              \
  INLINE void name##_sink(const type *row, long *heap, long size, long at, long item, long flip) { \
    for (long child; (child = 2 * at + 1) < size; heap[at] = heap[child], at = child) {            \
      child += rank_of(heap[least(child + 1, size - 1)]) < rank_of(heap[child]);                   \
      if (rank_of(item) < rank_of(heap[child]))                                                    \
        break;                                                                                     \
    }                                                                                              \
    heap[at] = item;                                                                               \
  }                                                                                                \
  INLINE void name(const type *in, long *out, long rows, long length, long count, int largest,     \
                   THREADS) {                                                                      \
    long flip = largest - 1;                                                                       \
    SHARE(r, count ? rows : 0) {                                                                   \
      const type *row = in + r * length;                                                           \
      long *heap = out + r * count;                                                                \
      for (long i = count - 1; i >= 0; i--)                                                        \
        name##_sink(row, heap, count, i, item_of(i), flip);                                        \
      for (long first = count; first < length; first += LANES) {                                   \
        unsigned passing = 0;                                                                      \
        __auto_type bar = key(row[(unsigned)~*heap]) ^ (int)flip;                                  \
        EACH(j, least(LANES, length - first))                                                      \
        passing |= (unsigned)((key(row[first + j]) ^ (int)flip) > bar) << (int)j;                  \
        for (; passing; passing &= passing - 1) {                                                  \
          long item = item_of(first + __builtin_ctz(passing));                                     \
          if (rank_of(item) > rank_of(*heap))                                                      \
            name##_sink(row, heap, count, 0, item, flip);                                          \
        }                                                                                          \
      }                                                                                            \
      for (long size = count - 1; size >= 0; size--) {                                             \
        long last = (unsigned)~*heap;                                                              \
        name##_sink(row, heap, size, 0, heap[size], flip);                                         \
        heap[size] = last;                                                                         \
      }                                                                                            \
    }                                                                                              \
  }
#define KEYED(i) ((key_of_float(row[i]) ^ flip) * (1l << 32) + (unsigned)~(i))
#define LOOKED_UP(item) ((row[(unsigned)~(item)] ^ flip) * ((__int128)1 << 32) + (unsigned)(item))
DEFINE_TOP(top_floats, float, key_of_float, KEYED, +)
DEFINE_TOP(top_integers, long, +, ~, LOOKED_UP)

typedef struct {
  long size, outputs, taps, stride, dilation, before, after;
} axis;

/* Up to LANES channels of one output. They stay in registers: a maximum that is kept in memory
 * becomes a masked store, which is slow. */
INLINE void pool_window(const float *restrict image, float *restrict pixel, long width,
                        long channels, long row, long column, axis down, axis across, int kind,
                        int counts_padding) {
  float parts[LANES];
  double totals[LANES] = {0};
  long count = 0, is_long = kind >= SUM && down.taps * across.taps > 2 * RUN;
  EACH(c, width) parts[c] = neutral(kind);
#pragma clang loop unroll(disable)
  EACH(r, down.taps) EACH(s, across.taps) {
    long y = row * down.stride + r * down.dilation - down.before;
    long x = column * across.stride + s * across.dilation - across.before;
    int inside = y >= 0 && y < down.size && x >= 0 && x < across.size;
    count += counts_padding ? y < down.size + down.after && x < across.size + across.after : inside;
    if (!inside)
      continue;
    const float *tap = image + (y * across.size + x) * channels;
    EACH(c, width) parts[c] = combine(parts[c], tap[c], kind);
    if (is_long && count % RUN == 0)
      EACH(c, width) totals[c] += parts[c], parts[c] = 0;
  }
  if (is_long)
    EACH(c, width) parts[c] += totals[c];
  EACH(c, width) pixel[c] = kind == AVG ? parts[c] / count : parts[c];
}

INLINE void pool(const float *restrict in, float *restrict out, long images, long channels,
                 axis down, axis across, int kind, int counts_padding, THREADS) {
#define POOL(first, width)                                                                         \
  pool_window(image + first, pixel + first, width, channels, row % down.outputs, column, down,     \
              across, kind, counts_padding)
  SHARE(row, images * down.outputs) EACH(column, across.outputs) {
    const float *image = in + row / down.outputs * down.size * across.size * channels;
    float *pixel = out + (row * across.outputs + column) * channels;
    EACH(block, channels / LANES) POOL(block * LANES, LANES);
    if (channels % LANES)
      POOL(channels / LANES * LANES, channels % LANES);
  }
}

INLINE void hide_future(const float *in, float *out, long rows, long queries, long keys, THREADS) {
  SHARE(r, rows)
  EACH(k, keys) out[r * keys + k] =
      k > r % queries + keys - queries ? neutral(MAX) : in[r * keys + k];
}

#include "detection.h"
#include "recurrent.h"
