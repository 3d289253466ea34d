#include "driver.h"

#include "kiss_fft.h"

static void work(size_t size) {
  static kiss_fft_cpx signal[2048], spectrum[2048];
  int lengths[] = {2048, 960, 1500};
  for (int n = 0; n < 3; n++) {
    kiss_fft_cfg plan = kiss_fft_alloc(lengths[n], 0, NULL, NULL);
    for (size_t at = 0; at + 4096 <= size; at += 1024) {
      for (int i = 0; i < lengths[n]; i++)
        signal[i] = (kiss_fft_cpx){(signed char)input[at + 2 * i + 1], input[at + 2 * i]};
      kiss_fft(plan, signal, spectrum);
      note_bytes(spectrum, 64);
    }
  }
}
