/* Random inputs, and random addresses. */
#include "harness.h"

static uint32_t scramble(uint32_t h) {
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

static uint64_t stressed(const tensor_spec *t, int64_t i, uint64_t bits) {
  int width = 8 * t->element_bytes;
  uint64_t twice = 1ull << t->mantissa_bits, bias = (1ull << (width - t->mantissa_bits - 2)) - 1;
  uint64_t reach = bias - 5 < 20 ? bias - 5 : 20;
  if (t->stress == LARGE_MEAN)
    return (bias + 2) * twice + bits % (twice / 16);
  if (t->stress == MIXED_SCALES)
    return bits - i / (t->period / 8 + 1) * 13 % reach * twice;
  if (i % t->period != t->period * 2 / 5)
    return bits;
  return t->stress == NANS ? (1ull << (width - 1)) - 1 : bits + reach * twice;
}

/* The counter-based generator of ops/reference.py: a random sign and a magnitude in [1/16, 1). */
void rlens_fill_input(const request *r, int index, void *data) {
  const tensor_spec *t = &r->tensors[index];
  if (t->given) {
    memcpy(data, (const char *)r + t->given, size_of(t));
    return;
  }
  uint32_t stream = ((uint32_t)r->seed * MAX_TENSORS + index) * 0x9e3779b9u;
  int width = 8 * t->element_bytes, mantissa = t->mantissa_bits;
  uint64_t doublings = t->below == ABOVE_ONE ? 4 : 0; /* of a sixteenth */
  uint64_t least = mantissa ? ((1ull << (width - mantissa - 2)) - 5 + doublings) << mantissa : 0;
  for (int64_t i = 0; i < t->elements; i++) {
    uint32_t h = scramble((uint32_t)i + stream);
    uint64_t bits = (uint64_t)(width > 32 ? scramble(h) : h) << 32 | h;
    uint64_t sign = t->below ? t->below == NEGATIVE : bits >> 63;
    if (mantissa)
      bits = sign << (width - 1) | (least + (bits & ((4ull << mantissa) - 1)));
    else if (t->below)
      bits %= t->below;
    if (t->stress)
      bits = stressed(t, i, bits);
    if (width == 32) /* a copy of a size that is not known here is a slow call */
      memcpy((char *)data + 4 * i, &bits, 4);
    else if (width == 16)
      memcpy((char *)data + 2 * i, &bits, 2);
    else
      memcpy((char *)data + i * t->element_bytes, &bits, t->element_bytes);
  }
}

unsigned rlens_shuffle_addresses(void) {
  static uint32_t state;
  state += (uint32_t)(uint64_t)(rlens_now() * 1e9) + getpid();
  /* Of every size, so that they fill the holes between the server's own mappings too. */
  for (int bits = 9; bits >= 0; bits--) {
    size_t pages = 1 + (state = scramble(state + 1)) % (1u << bits);
    mmap(NULL, pages * sysconf(_SC_PAGESIZE), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  return scramble(state);
}
