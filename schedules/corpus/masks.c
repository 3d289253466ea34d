/* A loop that uses more AVX-512 masks, all made before it, than there are registers for. */
#include <immintrin.h>

#include "vectors.h"

#define MASKS 10

WIDE void masks(const float *limits, const float *in, float *restrict out, long count) {
  __mmask16 chosen[MASKS];
  EACH(k, MASKS) chosen[k] = _mm512_cmp_ps_mask(AT(limits + 16 * k), AT(limits + 16 * k + 1), _CMP_LT_OQ);
  ROLLED(i, count) {
    __m512 x = AT(in + 16 * i), sum = x;
    EACH(k, MASKS) sum = _mm512_mask_add_ps(sum, chosen[k], sum, AT(in + 16 * (i + k + 1)));
    AT(out + 16 * i) = sum;
  }
}
