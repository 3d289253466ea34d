#include "driver.h"

#include "bzlib.h"

static void work(size_t size) {
  unsigned made = ROOM, back = ROOM;
  REQUIRE(!BZ2_bzBuffToBuffCompress((char *)packed, &made, (char *)input, size, 2, 0, 0));
  REQUIRE(!BZ2_bzBuffToBuffDecompress((char *)unpacked, &back, (char *)packed, made, 0, 0));
  note_round_trip(size, made);
}
