#include "driver.h"

#include "lzma.h"

static void work(size_t size) {
  size_t made = 0, read = 0, back = 0;
  uint64_t memory = UINT64_MAX;
  REQUIRE(!lzma_easy_buffer_encode(1, LZMA_CHECK_CRC64, NULL, input, size, packed, &made, ROOM));
  REQUIRE(!lzma_stream_buffer_decode(&memory, 0, NULL, packed, &read, made, unpacked, &back, ROOM));
  note_round_trip(size, made);
}
