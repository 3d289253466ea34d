#include "driver.h"

#include "gif_lib.h"

static size_t written, consumed;

static int put(GifFileType *gif, const GifByteType *bytes, int size) {
  memcpy(packed + written, bytes, size);
  return written += size, size;
}

static int get(GifFileType *gif, GifByteType *bytes, int size) {
  memcpy(bytes, packed + consumed, size);
  return consumed += size, size;
}

static void work(size_t size) {
  int error, height = size / (3 * WIDTH);
  GifFileType *gif = EGifOpen(NULL, put, &error);
  REQUIRE(EGifPutScreenDesc(gif, 3 * WIDTH, height, 8, 0, GifMakeMapObject(32, NULL)));
  REQUIRE(EGifPutImageDesc(gif, 0, 0, 3 * WIDTH, height, false, NULL));
  for (size_t i = 0; i < size; i++)
    input[i] >>= 3;
  REQUIRE(EGifPutLine(gif, input, 3 * WIDTH * height) && EGifCloseFile(gif, &error));
  REQUIRE((gif = DGifOpen(NULL, get, &error)) && DGifSlurp(gif));
  note_bytes(gif->SavedImages->RasterBits, 3 * WIDTH * height);
}
