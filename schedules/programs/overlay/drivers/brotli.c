#include "driver.h"

#include "brotli/decode.h"
#include "brotli/encode.h"

static void work(size_t size) {
  size_t made = ROOM, back = ROOM;
  REQUIRE(BrotliEncoderCompress(5, 18, BROTLI_MODE_GENERIC, size, input, &made, packed));
  for (int again = 0; again < 4; again++)
    REQUIRE(BrotliDecoderDecompress(made, packed, &back, unpacked));
  note_round_trip(size, made);
}
