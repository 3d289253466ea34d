/* What every driver shares: it works on the file that it is given, and prints a checksum. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ROOM (8 << 20)
#define WIDTH 256 /* of a picture, whose pixels are three bytes */
#define REQUIRE(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), exit(1)))

static unsigned char input[ROOM], packed[ROOM], unpacked[ROOM];
static uint64_t checksum;

static void note(uint64_t value) { checksum = (checksum ^ value) * 0x100000001b3u + 1; }

static void note_bytes(const void *bytes, size_t size) {
  for (size_t i = 0; i + 8 <= size; i += 8) {
    uint64_t word;
    memcpy(&word, (const char *)bytes + i, 8);
    note(word);
  }
  note(size);
}

/* For a compressor, once `packed` and `unpacked` are filled. */
static inline void note_round_trip(size_t size, size_t packed_size) {
  REQUIRE(memcmp(input, unpacked, size) == 0);
  note_bytes(packed, packed_size);
}

static void work(size_t size);

int main(int count, char **words) {
  FILE *file = count == 2 ? fopen(words[1], "rb") : NULL;
  REQUIRE(file);
  work(fread(input, 1, ROOM / 2, file));
  printf("%016llx\n", (unsigned long long)checksum);
}
