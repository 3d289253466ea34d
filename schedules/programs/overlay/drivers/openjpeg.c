#include "driver.h"

#include "openjpeg.h"

static size_t written, consumed;

static OPJ_SIZE_T put(void *bytes, OPJ_SIZE_T size, void *unused) {
  memcpy(packed + written, bytes, size);
  return written += size, size;
}

static OPJ_SIZE_T get(void *bytes, OPJ_SIZE_T size, void *unused) {
  size = size < written - consumed ? size : written - consumed;
  memcpy(bytes, packed + consumed, size);
  return consumed += size, size ? size : (OPJ_SIZE_T)-1;
}

static void work(size_t size) {
  unsigned height = size / (3 * WIDTH);
  opj_image_cmptparm_t plane = {.dx = 1, .dy = 1, .w = WIDTH, .h = height, .prec = 8};
  opj_image_t *image =
      opj_image_create(3, (opj_image_cmptparm_t[]){plane, plane, plane}, OPJ_CLRSPC_SRGB);
  image->x1 = WIDTH, image->y1 = height;
  for (size_t i = 0; i < 3 * WIDTH * height; i++)
    image->comps[i % 3].data[i / 3] = input[i];
  opj_cparameters_t coding;
  opj_set_default_encoder_parameters(&coding);
  coding.tcp_numlayers = coding.cp_disto_alloc = coding.tcp_mct = 1;
  opj_codec_t *codec = opj_create_compress(OPJ_CODEC_J2K);
  opj_stream_t *stream = opj_stream_default_create(OPJ_FALSE);
  opj_stream_set_write_function(stream, put);
  REQUIRE(opj_setup_encoder(codec, &coding, image) && opj_start_compress(codec, image, stream));
  REQUIRE(opj_encode(codec, stream) && opj_end_compress(codec, stream));

  opj_dparameters_t decoding;
  opj_set_default_decoder_parameters(&decoding);
  codec = opj_create_decompress(OPJ_CODEC_J2K);
  stream = opj_stream_default_create(OPJ_TRUE);
  opj_stream_set_read_function(stream, get);
  opj_stream_set_user_data_length(stream, written);
  REQUIRE(opj_setup_decoder(codec, &decoding) && opj_read_header(stream, codec, &image));
  REQUIRE(opj_decode(codec, stream, image));
  note_bytes(packed, written);
  note_bytes(image->comps[1].data, 4 * WIDTH * height);
}
