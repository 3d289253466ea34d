/* Seven add-rotate-xor rounds, unrolled, over 16 state and 16 message vectors. */
#include "vectors.h"

#define MIX(p, q, r, n) x[p] += x[q], x[r] ^= x[p], x[r] = ROTATE32(x[r], n)
#define HALF(a, b, c, d, word, n, k) x[a] += m[word], MIX(a, b, d, n), MIX(c, d, b, k)
/* Each round takes the message in another order. */
#define WORD(k) (((k) * (2 * round + 1) + 3 * round) % 16)
#define QUARTER(a, b, c, d, k) \
  HALF(a, b, c, d, WORD(k), 16, 20), HALF(a, b, c, d, WORD((k) + 1), 24, 25)
#ifdef __clang__
#define ALL EACH
#else
#define ALL(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif

WIDE void arx(words *restrict chain, const words *restrict message, long blocks) {
  words h[8];
  ALL(i, 8) h[i] = chain[i];
  ROLLED(block, blocks) {
    words m[16], x[16];
    ALL(i, 16) m[i] = message[16 * block + i];
    ALL(i, 8) x[i] = h[i], x[8 + i] = (words){0} + (uint32_t)(0x9e3779b9u * (i + 1) + (i > 5) * block);
    ALL(round, 7) {
      ALL(i, 4) QUARTER(i, 4 + i, 8 + i, 12 + i, 2 * i);
      ALL(i, 4) QUARTER(i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4, 8 + 2 * i);
    }
    ALL(i, 8) h[i] = x[i] ^ x[8 + i];
  }
  ALL(i, 8) chain[i] = h[i];
}
