/* The server's half of farm/rpc/secret.py. */
#include "server.h"

#include <ctype.h>
#include <sys/random.h>
#include <sys/stat.h>

#define SHORTEST 16
#define LONGEST 1024

void hmac_sha256(unsigned char *out, const void *key, size_t key_size, const void *text,
                 size_t size);

static unsigned char content[LONGEST + 1], *secret;
static size_t secret_size;

void read_secret(const char *path) {
  FILE *file = strcmp(path, "-") ? fopen(path, "rb") : stdin;
  size_t size = file ? fread(content, 1, sizeof content, file) : 0;
  struct stat status;
  if (!file || ferror(file) || fstat(fileno(file), &status))
    fail(BAD_INPUT, "cannot read --secret-file '%s': %s", path, strerror(errno));
  freopen("/dev/null", "r", file); /* which no kernel can then read */
  unsigned char *end = content + size;
  for (secret = content + 3 * !memcmp(content, "\xef\xbb\xbf", 3);
       secret < end && isspace(*secret);)
    secret++;
  while (end > secret && isspace(end[-1]))
    end--;
  if ((secret_size = end - secret) < SHORTEST || size > LONGEST)
    fail(BAD_INPUT, "--secret-file '%s' must hold %d to %d bytes, as from `openssl rand -hex 32`",
         path, SHORTEST, LONGEST);
  if (S_ISREG(status.st_mode) && status.st_mode & S_IROTH)
    say("every user can read '%s'; chmod 600 it", path);
}

bool has_secret(void) { return secret_size; }

void draw_nonce(unsigned char nonce[PROOF_BYTES]) {
  while (getrandom(nonce, PROOF_BYTES, 0) != PROOF_BYTES)
    if (errno != EINTR)
      fail(FAILURE, "the system gives no random numbers: %s", strerror(errno));
}

void prove(unsigned char proof[PROOF_BYTES], char role, const exchange *e, const char *place) {
  unsigned char text[1 + 2 * PROOF_BYTES + MAX_PLACE] = {role};
  memcpy(text + 1, e, 2 * PROOF_BYTES);
  size_t size = strnlen(place, MAX_PLACE);
  memcpy(text + 1 + 2 * PROOF_BYTES, place, size);
  hmac_sha256(proof, secret, secret_size, text, 1 + 2 * PROOF_BYTES + size);
}
