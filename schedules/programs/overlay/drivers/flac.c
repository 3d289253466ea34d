#include "driver.h"

#include "FLAC/stream_encoder.h"

static FLAC__StreamEncoderWriteStatus put(const FLAC__StreamEncoder *encoder,
                                          const FLAC__byte *bytes, size_t size, uint32_t samples,
                                          uint32_t frame, void *unused) {
  note_bytes(bytes, size);
  return FLAC__STREAM_ENCODER_WRITE_STATUS_OK;
}

static void work(size_t size) {
  FLAC__int32 *samples = malloc(2 * size);
  for (size_t i = 0; i < size / 2; i++)
    samples[i] = (int16_t)(input[2 * i] | input[2 * i + 1] << 8);
  FLAC__StreamEncoder *encoder = FLAC__stream_encoder_new();
  FLAC__stream_encoder_set_compression_level(encoder, 8);
  FLAC__stream_encoder_set_verify(encoder, 1);
  REQUIRE(!FLAC__stream_encoder_init_stream(encoder, put, NULL, NULL, NULL, NULL));
  REQUIRE(FLAC__stream_encoder_process_interleaved(encoder, samples, size / 4));
  REQUIRE(FLAC__stream_encoder_finish(encoder));
}
