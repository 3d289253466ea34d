/* What the driver and a model's untuned steps agree on. */
#pragma once

/* A step's table has its tensors, and then these. */
enum { PACKED = 16, SIZES, FAULT, SLOTS };

/* Where the seed lies, from the dimensions. */
enum { SEED = -1 };

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (long i = 0; i < (count); i++)

/* What models/graph/sizes.py writes sizes with. A divisor is positive. */
INLINE long floor_div(long a, long b) { return a / b - (a % b < 0); }
INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
