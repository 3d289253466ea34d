#include "driver.h"

#include "tomcrypt.h"

static void work(size_t size) {
  unsigned char key[64];
  hash_state hash;
  REQUIRE(!sha3_512_init(&hash) && !sha3_process(&hash, input, size) && !sha3_done(&hash, key));
  symmetric_key cipher;
  REQUIRE(!twofish_setup(key, 32, 0, &cipher));
  for (size_t at = 0; at + 16 <= size; at += 16)
    twofish_ecb_encrypt(input + at, packed + at, &cipher);
  REQUIRE(!blake2b_512_init(&hash) && !blake2b_process(&hash, packed, size));
  REQUIRE(!blake2b_done(&hash, key));
  note_bytes(key, sizeof key);
  REQUIRE(!sha1_init(&hash) && !sha1_process(&hash, packed, size) && !sha1_done(&hash, key));
  note_bytes(key, sizeof key);
}
