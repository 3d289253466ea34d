#include "driver.h"

#include "tommath.h"

static void work(size_t size) {
  mp_int a, b, modulus, result;
  REQUIRE(!mp_init_multi(&a, &b, &modulus, &result, NULL));
  for (size_t at = 0, bytes = 64; at + 1024 <= size; at += 1024, bytes = 64 + at / 16 % 256) {
    input[at + 512 + bytes - 1] |= 1;
    REQUIRE(!mp_from_ubin(&a, input + at, bytes) && !mp_from_ubin(&b, input + at + 256, bytes));
    REQUIRE(!mp_from_ubin(&modulus, input + at + 512, bytes));
    REQUIRE(!mp_exptmod(&a, &b, &modulus, &result) && !mp_gcd(&result, &a, &b));
    REQUIRE(!mp_mul(&result, &b, &a) && !mp_to_radix(&a, (char *)packed, ROOM, NULL, 10));
    note_bytes(packed, strlen((char *)packed));
  }
}
