#include "driver.h"

#include "opus.h"

static void work(size_t size) {
  OpusEncoder *encoder = opus_encoder_create(48000, 1, OPUS_APPLICATION_VOIP, NULL);
  OpusDecoder *decoder = opus_decoder_create(48000, 1, NULL);
  opus_encoder_ctl(encoder, OPUS_SET_BITRATE(32000));
  opus_int16 frame[960];
  for (size_t at = 0; at + sizeof frame <= size; at += sizeof frame) {
    memcpy(frame, input + at, sizeof frame);
    int made = opus_encode(encoder, frame, 960, packed, 4000);
    REQUIRE(opus_decode(decoder, packed, made, frame, 960, 0) == 960);
    note_bytes(frame, sizeof frame);
  }
}
