#include "server.h"

#include <ctype.h>
#include <getopt.h>
#include <sched.h>

static const char USAGE[] =
    "usage: serve --tracker HOST:PORT --key KEY [options]\n"
    "  --host H           the address to listen on (127.0.0.1)\n"
    "  --port P           the port (the first free one from 9090)\n"
    "  --advertise H[:P]  where clients reach this server, if not at that address\n"
    "  --cores LIST       the cores to keep to, such as 2,4-7 (all)\n"
    "  --idle SECONDS     how long a silent client keeps the device (30)\n"
    "  --secret-file FILE serve only those who know what it holds (RLENS_SECRET_FILE)\n"
    "  --no-secret        serve anyone who reaches it; one of these two is needed\n";

static char *trim(char *text, const char *junk) {
  text += strspn(text, junk);
  for (size_t size = strlen(text); size && strchr(junk, text[size - 1]);)
    text[--size] = 0;
  return text;
}

static int number(const char *what, char *text, int low, int high) {
  char *end;
  long value = strtol(text = trim(text, " \t\r"), &end, 10);
  if (!isdigit((unsigned char)*text) || *end || value < low || value > high)
    fail(BAD_INPUT, "%s must be a whole number from %d to %d, not '%s'", what, low, high, text);
  return value;
}

/* Names go into the tracker's JSON as they are. */
static const char *name(const char *flag, char *text, size_t limit) {
  bool plain = *text && strlen(text) <= limit;
  for (const char *c = text; *c; c++)
    plain &= *c > ' ' && *c <= '~' && *c != '"' && *c != '\\';
  if (!plain)
    fail(BAD_INPUT, "%s takes 1 to %zu ASCII characters, with no space, \" or \\, not '%.120s'",
         flag, limit, text);
  return text;
}

static void read_host(address *into, const char *flag, char *text) {
  strcpy(into->host, name(flag, trim(text, " \t\r[]"), 253));
}

static void read_address(address *into, const char *flag, char *text, bool needs_port) {
  char *colon = strrchr(text, ':');
  bool has_port = colon && (needs_port || colon == strchr(text, ':') || colon[-1] == ']');
  if (has_port) {
    *colon = 0;
    into->port = number("a port", colon + 1, 1, 65535);
  } else if (needs_port) {
    fail(BAD_INPUT, "%s takes HOST:PORT, not '%s'", flag, text);
  }
  read_host(into, flag, text);
}

static void keep_to(char *list) {
  cpu_set_t wanted, granted;
  CPU_ZERO(&wanted);
  for (char *range; (range = strsep(&list, ","));) {
    int first = number("each of --cores", strsep(&range, "-"), 0, CPU_SETSIZE - 1);
    int last =
        range ? number("the end of a range in --cores", range, first, CPU_SETSIZE - 1) : first;
    while (first <= last)
      CPU_SET(first++, &wanted);
  }
  /* Linux drops the cores that we may not have, and complains only if none is left. */
  bool refused = sched_setaffinity(0, sizeof wanted, &wanted) != 0;
  sched_getaffinity(0, sizeof granted, &granted);
  for (int core = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &wanted) && (refused || !CPU_ISSET(core, &granted)))
      fail(BAD_INPUT, "--cores names core %d, which is absent, offline or not ours to use", core);
}

settings read_options(int count, char **words) {
  static const struct option flags[] = {{"tracker", 1, NULL, 't'},
                                        {"key", 1, NULL, 'k'},
                                        {"host", 1, NULL, 'o'},
                                        {"port", 1, NULL, 'p'},
                                        {"cores", 1, NULL, 'c'},
                                        {"advertise", 1, NULL, 'a'},
                                        {"idle", 1, NULL, 'i'},
                                        {"help", 0, NULL, 'h'},
                                        {"secret-file", 1, NULL, 's'},
                                        {"no-secret", 0, NULL, 'n'},
                                        {0}};
  const char *secret_file = NULL, *variable = getenv("RLENS_SECRET_FILE");
  bool is_open = false;
  settings s = {.own = {"127.0.0.1", -1}, .idle_seconds = 30};
  for (int flag; (flag = getopt_long(count, words, ":h", flags, NULL)) != -1;) {
    if (flag == 't')
      read_address(&s.tracker, "--tracker", optarg, true);
    else if (flag == 'k')
      s.key = name("--key", trim(optarg, " \t\r"), MAX_KEY);
    else if (flag == 'o')
      read_host(&s.own, "--host", optarg);
    else if (flag == 'p')
      s.own.port = number("--port", optarg, 0, 65535);
    else if (flag == 'a')
      read_address(&s.advertised, "--advertise", optarg, false);
    else if (flag == 'c')
      keep_to(optarg);
    else if (flag == 'i')
      s.idle_seconds = number("--idle", optarg, 1, 1000000);
    else if (flag == 's')
      secret_file = optarg;
    else if (flag == 'n')
      is_open = true;
    else if (flag == 'h')
      exit(fputs(USAGE, stdout) < 0);
    else
      fail(BAD_INPUT, "'%s' %s", words[optind - 1], flag == ':' ? "needs a value" : "is no flag");
  }
  if (optind < count)
    fail(BAD_INPUT, "'%s' is no flag", words[optind]);
  if (!s.key || !s.tracker.port)
    fail(BAD_INPUT, "give --tracker HOST:PORT and --key KEY");
  if (is_open && secret_file)
    fail(BAD_INPUT, "give --secret-file or --no-secret, and not both");
  if (!is_open && !secret_file && !(variable && *variable))
    fail(BAD_INPUT, "a client can run anything here, so give --secret-file with a copy of the "
                    "host's ~/.config/rlens_tvm/secret, or --no-secret to let anyone in");
  if (!is_open)
    read_secret(secret_file ? secret_file : variable);
  return s;
}
