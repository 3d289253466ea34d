/* Runs two builds of a whole program in turn. farm/commands.py writes the request. */
#include "modes.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define SAID_BYTES 400

typedef struct {
  double seconds;
  int status;
} ending;

static void end_group(int unused) { kill(0, SIGKILL); }

static void redirect(int descriptor, const char *path, int flags) {
  if (dup2(open(path, flags | O_CLOEXEC, 0600), descriptor) < 0)
    _exit(BAD_REQUEST);
}

/* A keeper between us and the shell ends all that the command started: when the command ends, and
 * when we do. */
static ending run_shell(const char *folder, const char *command) {
  static ending *shared;
  shared = shared ? shared
                  : mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                         -1, 0);
  *shared = (ending){0, SIGKILL};
  pid_t parent = getpid(), keeper = fork();
  if (keeper < 0)
    _exit(NO_MEMORY);
  if (keeper > 0)
    return waitpid(keeper, NULL, 0), *shared;
  setpgid(0, 0);
  signal(SIGTERM, end_group);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  redirect(0, "/dev/null", O_RDONLY);
  redirect(1, "stdout", O_WRONLY | O_CREAT | O_TRUNC);
  redirect(2, "stderr", O_WRONLY | O_CREAT | O_TRUNC);
  if (getppid() != parent || chdir(folder) != 0)
    end_group(0);
  double began = rlens_now();
  pid_t shell = vfork();
  if (shell == 0) {
    execl("/bin/sh", "sh", "-c", command, (char *)NULL);
    _exit(127);
  }
  int status;
  if (shell > 0 && waitpid(shell, &status, 0) == shell)
    *shared = (ending){rlens_now() - began, status};
  end_group(0);
  _exit(0);
}

static uint64_t digest_of(const char *path) {
  uint64_t hash = 0xcbf29ce484222325u;
  FILE *file = rlens_need(fopen(path, "r"));
  for (int byte; (byte = getc_unlocked(file)) != EOF;)
    hash = (hash ^ byte) * 0x100000001b3u;
  fclose(file);
  return hash;
}

static void print_end_of(const char *path, FILE *reply) {
  FILE *file = rlens_need(fopen(path, "r"));
  fseek(file, -SAID_BYTES, SEEK_END); /* a shorter file stays at its start */
  for (int byte; (byte = getc(file)) != EOF;)
    fprintf(reply, "%02x", byte);
  fclose(file);
}

/* A program that moves between cores differs from itself by several percent. */
static void keep_to_cores(int count) {
  cpu_set_t allowed, chosen;
  CPU_ZERO(&chosen);
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (int core = CPU_SETSIZE - 1; core >= 0 && CPU_COUNT(&chosen) < count; core--)
    if (CPU_ISSET(core, &allowed))
      CPU_SET(core, &chosen);
  sched_setaffinity(0, sizeof chosen, &chosen);
}

void rlens_run_program(const request *r, FILE *reply) {
  const char *command = (const char *)r->samples, *set_up[2];
  set_up[0] = command + strlen(command) + 1;
  set_up[1] = set_up[0] + strlen(set_up[0]) + 1;
  keep_to_cores(r->threads);
  fcntl(fileno(reply), F_SETFD, FD_CLOEXEC);
  FILE *counts = rlens_need(fopen("counts", "w+e"));
  if (ftruncate(fileno(counts), 8 * r->sample_count) != 0)
    _exit(NO_MEMORY);
  setenv("RLENS_COUNTS", rlens_need(realpath("counts", NULL)), 1);

  fputs("{\"runs\": [", reply);
  int runs = *set_up[1] ? 2 * r->min_rounds : r->min_rounds, prepared = 1;
  for (int run = 0; run < runs && prepared; run++) {
    int side = *set_up[1] ? (run + 1) >> 1 & 1 : 0; /* ABBA */
    if (!(prepared = run_shell(".", set_up[side]).status == 0))
      break;
    ending end = run_shell("program", command);
    int status = WIFSIGNALED(end.status) ? -WTERMSIG(end.status) : WEXITSTATUS(end.status);
    fprintf(reply, "%s[%d, %lld, %d, %" PRIu64 "]", run ? ", " : "", side,
            (long long)(end.seconds * 1e9), status, digest_of("stdout"));
  }
  fprintf(reply, "], \"prepared\": %d, \"said\": \"", prepared);
  print_end_of("stderr", reply);
  fputs("\", \"counts\": [", reply);
  uint64_t count;
  for (int64_t i = 0; fread(&count, sizeof count, 1, counts) == 1; i++)
    fprintf(reply, "%s%" PRIu64, i ? "," : "", count);
  fputs("]}", reply);
}
