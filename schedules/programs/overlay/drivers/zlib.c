#include "driver.h"

#include "zlib.h"

static void work(size_t size) {
  uLongf made = ROOM, back = ROOM;
  REQUIRE(compress2(packed, &made, input, size, 6) == Z_OK);
  for (int again = 0; again < 4; again++)
    REQUIRE(uncompress(unpacked, &back, packed, made) == Z_OK);
  note_round_trip(size, made);
}
