/* The server's loop: callers, the one session, signals and the tracker. It never waits on a client.
 */
#include "server.h"

#include <ftw.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#define MAGIC 0xff271
#define MISMATCH (MAGIC + 2)
#define MAX_CALLERS 32 /* one more pushes out the oldest */
#define GREETING_SECONDS 5.0
#define TICK_SECONDS 1.0

typedef struct {
  int32_t magic, size;
  char text[512];
} greeting;
#define GREETING_HEAD 8

typedef struct {
  double deadline;
  size_t received;
  greeting greeting;
  const char *match_key, *options; /* within the greeting, once it is whole */
  exchange exchange;
} caller;

enum { SIGNALS, LISTENER, TRACKER, SESSION, CALLERS, WATCHED = CALLERS + MAX_CALLERS };
static struct pollfd watched[WATCHED];
static caller callers[MAX_CALLERS];
static double next_tick;
static struct {
  pid_t child;
  double deadline;
  char folder[PATH_MAX];
} session;

static void hang_up(int slot) {
  if (watched[slot].fd >= 0)
    close(watched[slot].fd);
  watched[slot].fd = -1;
  watched[slot].revents = 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  remove(path);
  return 0;
}

/* The harness's children die with the session's process. */
static void end_session(void) {
  if (session.child > 0) {
    kill(session.child, SIGKILL);
    waitpid(session.child, NULL, 0);
  }
  if (session.folder[0])
    nftw(session.folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
  memset(&session, 0, sizeof session);
  hang_up(SESSION);
}

static bool make_folder(char folder[PATH_MAX]) {
  const char *temporary = getenv("TMPDIR");
  char name[PATH_MAX];
  snprintf(name, sizeof name, "%s/rlens-XXXXXX", temporary && *temporary ? temporary : "/tmp");
  if (mkdtemp(name) && realpath(name, folder))
    return true;
  say("cannot create %s: %s", name, strerror(errno));
  return false;
}

static void begin_session(const settings *s, int socket, const char *options) {
  watched[SESSION].fd = socket;
  const char *timeout = options ? strstr(options, "-timeout=") : NULL;
  session.deadline = timeout ? now() + atof(timeout + strlen("-timeout=")) : INFINITY;
  if (!make_folder(session.folder) || (session.child = fork()) < 0)
    return end_session();
  if (session.child > 0)
    return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (int slot = 0; slot < WATCHED; slot++)
    if (slot != SESSION)
      hang_up(slot);
  limit_waits(socket, s->idle_seconds);
  greeting ours = {MAGIC};
  ours.size = snprintf(ours.text, sizeof ours.text, "server:%s", s->key);
  write(socket, &ours, GREETING_HEAD + ours.size);
  run_session(socket, session.folder);
}

static void let_in(const settings *s, int slot) {
  caller *c = &callers[slot - CALLERS];
  int socket = watched[slot].fd;
  if (c->match_key && tracker_redeem(c->match_key)) {
    watched[slot].fd = -1;
    return begin_session(s, socket, c->options);
  }
  send(socket, &(int32_t){MISMATCH}, sizeof(int32_t), MSG_DONTWAIT);
  hang_up(slot);
}

static void send_with_code(int socket, int32_t code, const unsigned char *bytes) {
  unsigned char message[sizeof code + PROOF_BYTES];
  memcpy(message, &code, sizeof code);
  memcpy(message + sizeof code, bytes, PROOF_BYTES);
  send(socket, message, sizeof message, MSG_DONTWAIT);
}

/* Reads what has come of a caller's nonce and proof. */
static void hear_proof(const settings *s, int slot) {
  caller *c = &callers[slot - CALLERS];
  int socket = watched[slot].fd;
  ssize_t count = recv(socket, (char *)&c->exchange + c->received, sizeof(exchange) - c->received,
                       MSG_DONTWAIT);
  if (count > 0 && (c->received += count) < sizeof(exchange))
    return;
  char place[MAX_PLACE];
  unsigned char proof[PROOF_BYTES];
  place_of(s, socket, place);
  prove(proof, 'C', &c->exchange, place);
  if (count > 0 && digests_match(proof, c->exchange.callers_proof)) {
    prove(proof, 'L', &c->exchange, place);
    limit_waits(socket, s->idle_seconds);
    send_with_code(socket, ACCEPTED, proof);
    return let_in(s, slot);
  }
  say("refused a client that %s", count > 0 ? "had a wrong proof of the secret" : "had no secret");
  send(socket, &(int32_t){REFUSED}, sizeof(int32_t), MSG_DONTWAIT);
  hang_up(slot);
  tracker_redeem(c->match_key); /* so that a new one is on offer at once */
  next_tick = 0;
}

/* Reads what has come of a caller's greeting: "client:MATCHKEY", and perhaps options. */
static void hear(const settings *s, int slot) {
  caller *c = &callers[slot - CALLERS];
  if (c->match_key)
    return hear_proof(s, slot);
  greeting *g = &c->greeting;
  int socket = watched[slot].fd;
  size_t whole = GREETING_HEAD + (c->received < GREETING_HEAD ? 0 : g->size);
  ssize_t count = recv(socket, (char *)g + c->received, whole - c->received, MSG_DONTWAIT);
  if (count <= 0)
    return hang_up(slot);
  if ((c->received += count) < GREETING_HEAD)
    return;
  if (g->magic != MAGIC || g->size <= 0 || g->size >= (int)sizeof g->text)
    return hang_up(slot);
  if (c->received < GREETING_HEAD + (size_t)g->size)
    return;
  char *options = g->text, *name = strsep(&options, " ");
  c->match_key = strncmp(name, "client:", 7) == 0 && tracker_offered(name + 7) ? name + 7 : NULL;
  c->options = options;
  if (!c->match_key || !has_secret())
    return let_in(s, slot);
  draw_nonce(c->exchange.listeners_nonce);
  c->received = PROOF_BYTES;
  send_with_code(socket, CHALLENGE, c->exchange.listeners_nonce);
}

static void admit(void) {
  int socket = accept(watched[LISTENER].fd, NULL, NULL), place = 0;
  for (int i = 0; i < MAX_CALLERS && watched[CALLERS + place].fd >= 0; i++)
    if (watched[CALLERS + i].fd < 0 || callers[i].deadline < callers[place].deadline)
      place = i;
  hang_up(CALLERS + place);
  watched[CALLERS + place].fd = socket;
  callers[place] = (caller){now() + GREETING_SECONDS};
}

static int signals_as_file(void) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGCHLD);
  sigaddset(&set, SIGINT);
  sigaddset(&set, SIGTERM);
  sigprocmask(SIG_BLOCK, &set, NULL);
  signal(SIGCHLD, SIG_DFL);
  signal(SIGPIPE, SIG_IGN);
  return signalfd(-1, &set, 0);
}

static void take_signal(void) {
  struct signalfd_siginfo caught;
  if (read(watched[SIGNALS].fd, &caught, sizeof caught) > 0 && caught.ssi_signo != SIGCHLD) {
    end_session();
    _exit(130);
  }
  if (session.child && waitpid(session.child, NULL, WNOHANG) > 0) {
    session.child = 0;
    end_session();
  }
}

int main(int count, char **words) {
  settings s = read_options(count, words);
  load_runtime();
  for (int slot = 0; slot < WATCHED; slot++)
    watched[slot] = (struct pollfd){-1, slot == SESSION ? POLLRDHUP : POLLIN};
  watched[SIGNALS].fd = signals_as_file();
  watched[LISTENER].fd = listen_on(&s);
  say("serving on %s:%d", s.own.host, s.own.port);

  for (;;) {
    if (now() >= next_tick) {
      tracker_keep_up(&s, !session.child);
      watched[TRACKER].fd = tracker_socket();
      next_tick = now() + TICK_SECONDS;
    }
    double wait = next_tick - now();
    if (poll(watched, WATCHED, wait > 0 ? 1 + wait * 1000 : 0) < 0)
      continue;
    bool was_busy = session.child;
    if (watched[SIGNALS].revents)
      take_signal();
    if (session.child && (watched[SESSION].revents || now() > session.deadline))
      end_session();
    if (watched[TRACKER].revents || (was_busy && !session.child))
      next_tick = 0;
    for (int slot = CALLERS; slot < WATCHED; slot++)
      if (watched[slot].revents)
        hear(&s, slot);
      else if (now() > callers[slot - CALLERS].deadline)
        hang_up(slot);
    if (watched[LISTENER].revents)
      admit();
  }
}
