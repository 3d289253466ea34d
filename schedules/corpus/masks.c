/* A loop that uses more AVX-512 masks, all made before it, than there are registers for. */
#include <immintrin.h>

#include "vectors.h"

#define MASKS 10
#define ROWS 6

WIDE void masks(const float *limits, const float *in, float *restrict out, long count) {
  __mmask16 chosen[MASKS];
  EACH(k, MASKS) {
    chosen[k] = _mm512_cmp_ps_mask(AT(limits + 16 * k), AT(limits + 16 * k + 1), _CMP_LT_OQ);
    __asm__("" : "+k"(chosen[k])); /* or the comparison is made again in the loop */
  }
  ROLLED(i, count / ROWS) EACH(row, ROWS) {
    const float *from = in + 16 * (ROWS * i + row);
    __m512 sum = AT(from);
    EACH(k, MASKS) sum = _mm512_mask_add_ps(sum, chosen[k], sum, AT(from + 16 * (k + 1)));
    AT(out + 16 * (ROWS * i + row)) = sum;
  }
}
