/* Messages, the clock and sockets. */
#include "server.h"

#include <netinet/tcp.h>
#include <stdarg.h>
#include <time.h>

#define FIRST_PORT 9090 /* TVM's own default */
#define PORTS 100

void say(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  va_end(values);
  fputc('\n', stderr);
}

void fail(int status, const char *format, ...) {
  char line[512];
  va_list values;
  va_start(values, format);
  vsnprintf(line, sizeof line, format, values);
  va_end(values);
  for (char *c = line; *c; c++)
    *c = (unsigned char)*c < ' ' ? ' ' : *c;
  say("error: %s", line);
  exit(status);
}

double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}

static void set(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

void limit_waits(int socket, int seconds) {
  struct timeval limit = {seconds, 0};
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  set(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  /* These notice a peer that lost power while we were not reading from it. */
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 15);
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(socket, IPPROTO_TCP, TCP_KEEPCNT, 3);
}

static struct addrinfo *look_up(const char *host, int port) {
  char service[16];
  snprintf(service, sizeof service, "%d", port);
  struct addrinfo wanted = {.ai_socktype = SOCK_STREAM}, *found;
  return getaddrinfo(host, service, &wanted, &found) == 0 ? found : NULL;
}

int connect_to(const address *peer, int seconds) {
  struct addrinfo *found = look_up(peer->host, peer->port);
  int connected = -1, error = EHOSTUNREACH;
  for (struct addrinfo *a = found; a && connected < 0; a = a->ai_next) {
    connected = socket(a->ai_family, SOCK_STREAM, 0);
    limit_waits(connected, seconds);
    if (connect(connected, a->ai_addr, a->ai_addrlen) != 0) {
      error = errno == EINPROGRESS ? ETIMEDOUT : errno;
      close(connected);
      connected = -1;
    }
  }
  if (found)
    freeaddrinfo(found);
  errno = error;
  return connected;
}

static int bind_to(const char *host, int port) {
  struct addrinfo *a = look_up(host, port);
  if (!a)
    fail(BAD_INPUT, "--host '%s' is not an address of this machine", host);
  int listener = socket(a->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
  set(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  int error = bind(listener, a->ai_addr, a->ai_addrlen) || listen(listener, 64) ? errno : 0;
  freeaddrinfo(a);
  if (!error)
    return listener;
  close(listener);
  errno = error;
  return -1;
}

/* Fills in the addresses that the options left open. A port below 0 means the first free one. */
int listen_on(settings *s) {
  int listener = bind_to(s->own.host, s->own.port < 0 ? FIRST_PORT : s->own.port);
  for (int i = 1; listener < 0 && errno == EADDRINUSE && s->own.port < 0 && i < PORTS; i++)
    listener = bind_to(s->own.host, FIRST_PORT + i);
  if (listener < 0)
    fail(BAD_INPUT, "cannot listen on '%s': %s; check --host and --port", s->own.host,
         strerror(errno));

  struct sockaddr_storage bound;
  socklen_t size = sizeof bound;
  char port[NI_MAXSERV], *host = s->own.host;
  getsockname(listener, (struct sockaddr *)&bound, &size);
  getnameinfo((struct sockaddr *)&bound, size, host, sizeof s->own.host, port, sizeof port,
              NI_NUMERICHOST | NI_NUMERICSERV);
  s->own.port = atoi(port);
  if (!s->advertised.port)
    s->advertised.port = s->own.port;
  if (!s->advertised.host[0] && strcmp(host, "0.0.0.0") != 0 && strcmp(host, "::") != 0)
    strcpy(s->advertised.host, host);
  if (!has_secret() && strncmp(host, "127.", 4) != 0 && strcmp(host, "::1") != 0)
    say("warning: RPC access is code execution: whoever reaches %s port %s can run anything as "
        "this user, because of --no-secret",
        host, port);
  return listener;
}

void place_of(const settings *s, int socket, char *place) {
  struct sockaddr_storage own;
  socklen_t size = sizeof own;
  char host[NI_MAXHOST] = "";
  if (!getsockname(socket, (struct sockaddr *)&own, &size))
    getnameinfo((struct sockaddr *)&own, size, host, sizeof host, NULL, 0, NI_NUMERICHOST);
  const char *seen = host + (strncmp(host, "::ffff:", 7) ? 0 : 7); /* IPv4, on a socket for both */
  snprintf(place, MAX_PLACE, "%s:%d", *s->advertised.host ? s->advertised.host : seen,
           s->advertised.port);
}
