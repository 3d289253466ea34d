/* Keeps the server listed with its tracker, however long that was away. */
#include "server.h"

#include <stdarg.h>
#include <sys/random.h>

#define MAGIC 0x2f271
#define ANSWER_SECONDS 3
#define CLAIM_SECONDS 4.0 /* a client that was given our key has this long to come */

enum { PUT = 3, UPDATE_INFO = 5, GET_PENDING_MATCHKEYS = 7 };

static int tracker = -1;
static char offer[MAX_KEY + 20]; /* the match key that is out; empty if none is */
static double offer_seen;        /* when the tracker last still had it */
static char reply[1 << 14];
static const char *secret_trouble; /* with the last attempt to join */

int tracker_socket(void) { return tracker; }

static bool receive(void *into, size_t size) {
  errno = ECONNRESET;
  return recv(tracker, into, size, MSG_WAITALL) == (ssize_t)size;
}

__attribute__((format(printf, 1, 2))) static bool ask(const char *format, ...) {
  struct {
    int32_t size;
    char text[2048];
  } message;
  va_list values;
  va_start(values, format);
  message.size = vsnprintf(message.text, sizeof message.text, format, values);
  va_end(values);
  uint32_t size;
  if (write(tracker, &message, sizeof message.size + message.size) < 0 ||
      !receive(&size, sizeof size) || size >= sizeof reply || !receive(reply, size))
    return false;
  reply[size] = 0;
  return true;
}

static const char *advertised_host(const settings *s) {
  static char json[NI_MAXHOST + 2];
  snprintf(json, sizeof json, "\"%s\"", s->advertised.host);
  return s->advertised.host[0] ? json : "null";
}

static int32_t greet(void) {
  int32_t magic = MAGIC;
  return write(tracker, &magic, sizeof magic) > 0 && receive(&magic, sizeof magic) ? magic : 0;
}

static bool answer_challenge(void) {
  exchange e;
  int32_t verdict = 0;
  unsigned char given[PROOF_BYTES], expected[PROOF_BYTES];
  if (!has_secret())
    return secret_trouble = "wants a secret; give its --secret-file, or give it --no-secret too",
           false;
  if (!receive(e.listeners_nonce, PROOF_BYTES))
    return false;
  draw_nonce(e.callers_nonce);
  prove(e.callers_proof, 'C', &e, "tracker");
  prove(expected, 'L', &e, "tracker");
  if (write(tracker, (char *)&e + PROOF_BYTES, 2 * PROOF_BYTES) < 0 ||
      !receive(&verdict, sizeof verdict))
    return false;
  if (verdict == ACCEPTED && receive(given, sizeof given) && digests_match(given, expected))
    return true;
  return secret_trouble = "has another secret; give both the same --secret-file", false;
}

static bool join(const settings *s) {
  offer[0] = 0;
  secret_trouble = NULL;
  int32_t magic = (tracker = connect_to(&s->tracker, ANSWER_SECONDS)) >= 0 ? greet() : 0;
  if (magic == CHALLENGE && answer_challenge())
    magic = greet();
  return magic == MAGIC &&
         ask("[%d, {\"key\": \"server:%s\", \"addr\": [%s, %d], \"server\": \"rlens\", "
             "\"device\": %s}]",
             UPDATE_INFO, s->key, advertised_host(s), s->advertised.port, describe_device());
}

static bool stay_on_offer(const settings *s, bool free) {
  if (!ask("[%d]", GET_PENDING_MATCHKEYS))
    return false;
  if (offer[0] && strstr(reply, offer))
    offer_seen = now();
  if (!free || (offer[0] && now() - offer_seen < CLAIM_SECONDS))
    return true;
  /* A board that has just booted may have no entropy yet, and the key need only be new. */
  unsigned long long salt = now() * 1e9;
  getrandom(&salt, sizeof salt, GRND_NONBLOCK);
  snprintf(offer, sizeof offer, "%s:%016llx", s->key, salt);
  offer_seen = now();
  return ask("[%d, \"%s\", [%d, \"%s\"], %s]", PUT, s->key, s->advertised.port, offer,
             advertised_host(s));
}

void tracker_keep_up(const settings *s, bool free) {
  static enum { UNKNOWN, LISTED, AWAY, SHUT_OUT } said;
  if ((tracker >= 0 || join(s)) && stay_on_offer(s, free)) {
    if (said != LISTED)
      say("listed as '%s' with the tracker at %s:%d", s->key, s->tracker.host, s->tracker.port);
    said = LISTED;
    return;
  }
  if (secret_trouble && said != SHUT_OUT)
    say("the tracker at %s:%d %s", s->tracker.host, s->tracker.port, secret_trouble);
  if (!secret_trouble && said != AWAY)
    say("no tracker answers at %s:%d (%s); trying again every second", s->tracker.host,
        s->tracker.port, strerror(errno == EAGAIN ? ETIMEDOUT : errno));
  said = secret_trouble ? SHUT_OUT : AWAY;
  if (tracker >= 0)
    close(tracker);
  tracker = -1;
}

bool tracker_offered(const char *match_key) { return offer[0] && strcmp(match_key, offer) == 0; }

bool tracker_redeem(const char *match_key) {
  bool matches = tracker_offered(match_key);
  if (matches)
    offer[0] = 0;
  return matches;
}
