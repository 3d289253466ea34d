#include "driver.h"

#include "snappy.h"

static void work(size_t size) {
  size_t made = 0;
  for (int again = 0; again < 8; again++) {
    snappy::RawCompress((char *)input, size, (char *)packed, &made);
    REQUIRE(snappy::RawUncompress((char *)packed, made, (char *)unpacked));
  }
  note_round_trip(size, made);
}
