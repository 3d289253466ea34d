#include "driver.h"

#include "src/webp/decode.h"
#include "src/webp/encode.h"

static void work(size_t size) {
  uint8_t *coded;
  size_t made = WebPEncodeRGB(input, WIDTH, size / (3 * WIDTH), 3 * WIDTH, 80, &coded);
  for (int again = 0; again < 3; again++)
    REQUIRE(WebPDecodeRGBInto(coded, made, unpacked, ROOM, 3 * WIDTH));
  note_bytes(unpacked, size);
}
