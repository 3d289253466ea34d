#include "driver.h"

#include "mbedtls/chachapoly.h"
#include "mbedtls/gcm.h"
#include "mbedtls/sha256.h"
#include "mbedtls/sha512.h"

static void work(size_t size) {
  unsigned char key[64], tag[32];
  REQUIRE(!mbedtls_sha512_ret(input, size, key, 0));
  mbedtls_chachapoly_context stream;
  mbedtls_chachapoly_init(&stream);
  REQUIRE(!mbedtls_chachapoly_setkey(&stream, key));
  REQUIRE(!mbedtls_chachapoly_encrypt_and_tag(&stream, size, key, key, 0, input, packed, tag));
  mbedtls_gcm_context block;
  mbedtls_gcm_init(&block);
  REQUIRE(!mbedtls_gcm_setkey(&block, MBEDTLS_CIPHER_ID_AES, key, 128));
  REQUIRE(!mbedtls_gcm_crypt_and_tag(&block, 1, size, key, 12, tag, 16, packed, unpacked, 16, tag));
  REQUIRE(!mbedtls_sha256_ret(unpacked, size, tag, 0));
  note_bytes(tag, sizeof tag);
}
