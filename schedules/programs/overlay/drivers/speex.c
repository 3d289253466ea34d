#include "driver.h"

#include "speex/speex.h"

static void work(size_t size) {
  void *encoder = speex_encoder_init(&speex_wb_mode), *decoder = speex_decoder_init(&speex_wb_mode);
  SpeexBits bits;
  speex_bits_init(&bits);
  spx_int16_t frame[320];
  for (size_t at = 0; at + sizeof frame <= size; at += sizeof frame) {
    memcpy(frame, input + at, sizeof frame);
    speex_bits_reset(&bits);
    speex_encode_int(encoder, frame, &bits);
    speex_bits_rewind(&bits);
    REQUIRE(speex_decode_int(decoder, &bits, frame) == 0);
    note_bytes(frame, sizeof frame);
  }
}
