/* The steps of models/operators/found.py and regions.py. */
#pragma once

INLINE void true_places(const unsigned char *truths, long *out, long length, THREADS) {
  long count = 0;
  EACH(i, length) if (truths[i]) out[count++] = i;
}

INLINE float area_of(const float *box) { return (box[2] - box[0]) * (box[3] - box[1]); }

INLINE float overlap_of(const float *a, const float *b) {
#define SIDE(n) op_relu(op_minimum(a[n + 2], b[n + 2]) - op_maximum(a[n], b[n]))
  float shared = SIDE(0) * SIDE(1);
  return shared / (area_of(a) + area_of(b) - shared);
}

/* `left` holds the numbers of the boxes that may still be kept, in order. */
INLINE void suppress(const float *boxes, const float *scores, const long *most,
                     const float *overlap, const float *floor, long *left, long *out, long images,
                     long classes, long length, int has_floor, THREADS) {
  long *row = out;
  EACH(image, images) EACH(kind, classes) {
    const float *own = scores + (image * classes + kind) * length,
                *box = boxes + image * length * 4;
    long count = 0;
    EACH(i, length) if (has_floor ? own[i] > *floor : own[i] == own[i]) left[count++] = i;
    for (long kept = 0; kept < *most && count; kept++) {
      long best = *left, before = count;
      EACH(i, before) best = own[left[i]] > own[best] ? left[i] : best;
      row += 3, row[0] = image, row[1] = kind, row[2] = best, count = 0;
      EACH(i, before)
      if (left[i] != best && !(overlap_of(box + 4 * left[i], box + 4 * best) > *overlap))
        left[count++] = left[i];
    }
  }
  *out = (row - out) / 3;
}

typedef struct {
  long place;
  float weight;
} tap;

/* Each sample has two taps. One beyond the image weighs nothing. */
INLINE tap tap_of(float start, float width, long cell, long number, long samples, long size) {
  float at = start + cell * width + (number / 2 + 0.5f) * width / samples;
  if (!(at >= -1 && at <= size))
    return (tap){0, 0};
  float near = op_clip(at, 0, size - 1), rest = near - (long)near;
  return (tap){least((long)near + number % 2, size - 1), number % 2 ? rest : 1 - rest};
}

INLINE void align_regions(const float *x, const float *regions, const long *images,
                          float *restrict out, long channels, long height, long width, long count,
                          long rows, long columns, long ratio, long most_samples, int takes_max,
                          THREADS) {
#define SAMPLES(extent) (ratio ?: extent > 0 ? (long)op_ceil(op_minimum(extent, most_samples)) : 0)
  SHARE(cell, count * rows * columns) {
    long number = cell / (rows * columns);
    const float *region = regions + 4 * number;
    float tall = region[2] / rows, wide = region[3] / columns, *pixel = out + cell * channels;
    long down = SAMPLES(tall), across = SAMPLES(wide);
    EACH(c, channels) pixel[c] = takes_max && down * across ? neutral(MAX) : 0;
    EACH(i, 2 * down) EACH(j, 2 * across) {
      tap y = tap_of(region[0], tall, cell / columns % rows, i, down, height);
      tap z = tap_of(region[1], wide, cell % columns, j, across, width);
      const float *own = x + ((images[number] * height + y.place) * width + z.place) * channels;
      float weight = y.weight * z.weight / (takes_max ? 1 : down * across);
      EACH(c, channels)
      pixel[c] = combine(pixel[c], weight != 0 ? own[c] * weight : 0, takes_max ? MAX : SUM);
    }
  }
}

INLINE unsigned long mixed(unsigned long bits) {
  bits *= 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  return (bits ^ bits >> 27) * 0x94D049BB133111EB;
}

INLINE void noise(float *out, long count, unsigned long stream, long seed, THREADS) {
  unsigned long first = mixed(seed) + (stream << 32);
  SHARE(i, count) out[i] = ((int)(mixed(first + i) >> 41) + 0.5f) * 0x1p-23f;
}
