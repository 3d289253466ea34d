#include "driver.h"

#include "gsm.h"

static void work(size_t size) {
  gsm encoder = gsm_create(), decoder = gsm_create();
  gsm_signal frame[160];
  for (size_t at = 0; at + sizeof frame <= size; at += sizeof frame) {
    memcpy(frame, input + at, sizeof frame);
    gsm_encode(encoder, frame, packed);
    REQUIRE(gsm_decode(decoder, packed, frame) == 0);
    note_bytes(frame, sizeof frame);
  }
}
