#include "driver.h"

#include "lib/lz4hc.h"

static void work(size_t size) {
  for (int level = 0; level <= 4; level++) {
    int made = level < 4 ? LZ4_compress_default((char *)input, (char *)packed, size, ROOM)
                         : LZ4_compress_HC((char *)input, (char *)packed, size, ROOM, level);
    REQUIRE(LZ4_decompress_safe((char *)packed, (char *)unpacked, made, ROOM) == (int)size);
    note_round_trip(size, made);
  }
}
