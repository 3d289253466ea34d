#include "driver.h"

#include "lib/zstd.h"

static void work(size_t size) {
  for (int level = 1; level <= 3; level += 2) {
    size_t made = ZSTD_compress(packed, ROOM, input, size, level);
    REQUIRE(ZSTD_decompress(unpacked, ROOM, packed, made) == size);
    note_round_trip(size, made);
  }
}
