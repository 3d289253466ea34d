/* The steps of a recurrent layer, as models/operators/recurrent.py defines them. */
#pragma once

enum {
  ACT_RELU,
  ACT_TANH,
  ACT_SIGMOID,
  ACT_AFFINE,
  ACT_LEAKYRELU,
  ACT_THRESHOLDEDRELU,
  ACT_SCALEDTANH,
  ACT_HARDSIGMOID,
  ACT_ELU,
  ACT_SOFTSIGN,
  ACT_SOFTPLUS
};

typedef struct {
  int kind;
  float a, b;
} activation;

typedef struct {
  int gates, variant, backwards;
  float clip;
  activation acts[3];
} cell;

INLINE float activate(activation f, float x) {
  switch (f.kind) {
  case ACT_RELU:
    return op_relu(x);
  case ACT_TANH:
    return op_tanh(x);
  case ACT_SIGMOID:
    return op_sigmoid(x);
  case ACT_AFFINE:
    return f.a * x + f.b;
  case ACT_LEAKYRELU:
    return x < 0 ? f.a * x : x;
  case ACT_THRESHOLDEDRELU:
    return x > f.a ? x : 0;
  case ACT_SCALEDTANH:
    return f.a * op_tanh(f.b * x);
  case ACT_HARDSIGMOID:
    return op_clip(f.a * x + f.b, 0, 1);
  case ACT_ELU:
    return x > 0 ? x : f.a * op_expm1(x);
  case ACT_SOFTSIGN:
    return x / (1 + op_abs(x));
  default:
    return op_relu(x) + op_log1p(op_exp(-op_abs(x)));
  }
}

/* Sets `count` sums to their bias plus the state's products. */
INLINE void recur(const float *state, const float *r, const float *bias, float *restrict sums,
                  long size, long pitch, long count) {
#define COLUMNS(first, width)                                                                      \
  {                                                                                                \
    float own[2 * LANES];                                                                          \
    EACH(j, width) own[j] = bias[first + j];                                                       \
    UNROLL(1) EACH(k, size) EACH(j, width) own[j] += state[k] * r[k * pitch + first + j];          \
    EACH(j, width) sums[first + j] = own[j];                                                       \
  }
  EACH(block, count / (2 * LANES)) COLUMNS(block * 2 * LANES, 2 * LANES);
  COLUMNS(count / (2 * LANES) * 2 * LANES, count % (2 * LANES));
}

INLINE void recurrent_step(const float *x, const float *r, const float *more, float *sums, float *h,
                           float *c, long size, cell own) {
#define GATE(f, n, sum) activate(own.acts[f], op_clip(x[n * size + j] + (sum), -own.clip, own.clip))
#define PEEPING(n) GATE(0, n, sums[n * size + j] + more[(4 + n) * size + j] * c[j])
  long width = own.gates * size, resets_first = own.gates == 3 && !own.variant;
  recur(h, r, more, sums, size, width, resets_first ? 2 * size : width);
  if (own.gates == 1)
    INDEPENDENT(j, size) h[j] = GATE(0, 0, sums[j]);
  if (own.gates == 3) {
    float *reset = sums + size, *last = sums + 2 * size;
    INDEPENDENT(j, size) reset[j] = GATE(0, 1, reset[j]) * (resets_first ? h[j] : last[j]);
    if (resets_first)
      recur(reset, r + 2 * size, more + 2 * size, last, size, width, size);
    INDEPENDENT(j, size) {
      float update = GATE(0, 0, sums[j]);
      h[j] = (1 - update) * GATE(1, 2, resets_first ? last[j] : reset[j]) + update * h[j];
    }
  }
  if (own.gates == 4)
    INDEPENDENT(j, size) {
      float admit = PEEPING(0), forget = own.variant ? 1 - admit : PEEPING(2);
      c[j] = forget * c[j] + admit * GATE(1, 3, sums[3 * size + j]);
      h[j] = PEEPING(1) * activate(own.acts[2], c[j]);
    }
}

INLINE void recurrence(const float *given, const float *r, const float *more, const float *firsts,
                       const long *lengths, float *sums, float *out, long steps, long batch,
                       long size, cell own, THREADS) {
  SHARE(item, batch) {
    float *h = out + (steps * batch + item) * size, *c = h + batch * size;
    EACH(j, size) h[j] = lengths[item] > 0 ? firsts[item * size + j] : 0;
    EACH(j, size) c[j] = lengths[item] > 0 ? firsts[(batch + item) * size + j] : 0;
    EACH(turn, steps) {
      long step = own.backwards ? steps - 1 - turn : turn, row = step * batch + item;
      if (step < lengths[item])
        recurrent_step(given + row * own.gates * size, r, more, sums + item * own.gates * size, h,
                       c, size, own);
      EACH(j, size) out[row * size + j] = step < lengths[item] ? h[j] : 0;
    }
  }
}
