/* A TVM RPC server that needs no Python. TVM's own runtime serves each session, in a child process;
 * this program owns the port and the tracker connection, and outlives whatever a session does. */
#pragma once

#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#define MAX_KEY 100

typedef struct {
  char host[NI_MAXHOST];
  int port;
} address;

typedef struct {
  address tracker, own, advertised; /* with no advertised host, the tracker uses the one it sees */
  const char *key;
  int idle_seconds;
} settings;

/* options.c. It also keeps the process to its --cores. */
settings read_options(int count, char **words);

/* system.c */
enum { BAD_INPUT = 2, FAILURE = 3 };
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
__attribute__((format(printf, 2, 3))) _Noreturn void fail(int status, const char *format, ...);
double now(void);
int listen_on(settings *s);
int connect_to(const address *peer, int seconds); /* or -1, with errno set */
void limit_waits(int socket, int seconds);
void place_of(const settings *s, int socket, char *place); /* the HOST:PORT that its caller had */
const char *describe_device(void);                         /* as JSON */

/* secret.c and hmac.zig */
enum { CHALLENGE = 0x524c01, ACCEPTED, REFUSED, PROOF_BYTES = 32, MAX_PLACE = NI_MAXHOST + 16 };
typedef struct {
  unsigned char listeners_nonce[PROOF_BYTES], callers_nonce[PROOF_BYTES],
      callers_proof[PROOF_BYTES];
} exchange;
void read_secret(const char *path);
bool has_secret(void);
void draw_nonce(unsigned char nonce[PROOF_BYTES]);
void prove(unsigned char proof[PROOF_BYTES], char role, const exchange *e, const char *place);
bool digests_match(const unsigned char *a, const unsigned char *b);

/* tracker.c. A tracker hands each match key to one client, which then shows it to us. */
int tracker_socket(void); /* -1 while the tracker is away */
void tracker_keep_up(const settings *s, bool free);
bool tracker_offered(const char *match_key);
bool tracker_redeem(const char *match_key);

/* session.c */
void load_runtime(void);
_Noreturn void run_session(int socket, const char *folder);
