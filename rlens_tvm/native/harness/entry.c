/* The harness's entry point. A request runs in a forked child, so that a kernel that crashes or
 * never ends cannot take the RPC server with it. No call waits long for that child, so the host can
 * tell a slow kernel from a frozen device. */
#include "../ffi.h"
#include "modes.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define CALL_SECONDS 0.5
#define TICK_MS 100
/* A tick that takes this long means that the whole device stood still. */
#define STALL_SECONDS 1.0
#define OPENING "{\"reply\": ["

static pid_t child;
static int to_child;
static struct {
  int answered, stalled, timed_out; /* a child that has `answered` waits for more */
  double began, deadline;
  const char *changed;
  FILE *answer;
  char *text; /* what `answer` holds */
  size_t size;
} job;

/* The child's exit status, or minus its signal. */
static int reap(void) {
  if (child <= 0)
    return NO_MEMORY;
  close(to_child);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR)
    ;
  child = 0;
  if (job.timed_out)
    return TIMED_OUT;
  return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

static int send_all(const void *data, size_t size) {
  for (ssize_t count; size; data = (const char *)data + count, size -= count)
    if ((count = send(to_child, data, size, MSG_NOSIGNAL)) <= 0)
      return 0;
  return 1;
}

/* Any request that is not for the GPU ends the child that holds it, and so frees it for others. */
static void start(const char *content, size_t size) {
  free(job.text);
  memset(&job, 0, sizeof job);
  job.answer = open_memstream(&job.text, &job.size);
  fputs(OPENING, job.answer);
  rlens_changed_condition();
  job.changed = "";
  job.began = rlens_now();
  request *r = malloc(size);
  if (r) {
    memcpy(r, content, size);
    job.deadline = job.began + 1e-3 * r->limit_ms;
  }
  if (child > 0 && !(r && r->on_gpu && send_all(&size, sizeof size) && send_all(r, size))) {
    kill(child, SIGKILL);
    reap();
  }
  int ends[2];
  if (r && child <= 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0) {
    to_child = ends[0];
    if ((child = fork()) == 0)
      rlens_answer(r, ends[1]);
    close(ends[1]);
    if (child < 0)
      close(ends[0]);
  }
  free(r);
}

/* Collects the child's reply for a while. Returns whether it has ended. */
static int follow(void) {
  for (double began = rlens_now(), now = began; now - began < CALL_SECONDS;) {
    int readable = poll(&(struct pollfd){to_child, POLLIN}, 1, TICK_MS) > 0;
    double before = now;
    now = rlens_now();
    job.stalled |= now - before > STALL_SECONDS;
    char chunk[1 << 14];
    ssize_t count = readable ? read(to_child, chunk, sizeof chunk) : -1;
    if (count > 0) {
      job.answered = !chunk[count - 1];
      fwrite(chunk, 1, count - job.answered, job.answer);
      if (!job.answered)
        continue;
    }
    job.changed = *job.changed ? job.changed : rlens_changed_condition();
    if (job.answered || count == 0 || (readable && errno == ECONNRESET))
      return 1;
    if ((job.timed_out = now > job.deadline))
      return kill(child, SIGKILL), 1;
  }
  return 0;
}

static const char *finish(void) {
  int status = job.answered ? 0 : reap();
  if (status) /* it may have written half a reply */
    fseek(job.answer, strlen(OPENING), SEEK_SET);
  fprintf(job.answer,
          "], \"status\": %d, \"microseconds\": %lld, \"stalled\": %d, \"changed\": \"%s\", "
          "\"throttled\": \"%s\"}%c",
          status, (long long)((rlens_now() - job.began) * 1e6), job.stalled, job.changed,
          rlens_throttled_now(), 0);
  fclose(job.answer);
  job.answer = NULL;
  return job.text;
}

/* Called with a request to start it, and then with null for as long as it returns null. */
__attribute__((visibility("default"))) const char *rlens_ask(const char *content, size_t size) {
  if (content)
    start(content, size);
  return !job.answer || (child > 0 && !follow()) ? NULL : finish();
}

/* The same through TVM's runtime. */
__attribute__((visibility("default"))) int
__tvm_ffi_rlens_harness(void *self, const tvm_value *args, int32_t count, tvm_value *result) {
  const char *text =
      count ? rlens_ask(args[0].bytes->data, args[0].bytes->size) : rlens_ask(NULL, 0);
  int (*to_string)(const tvm_bytes *, tvm_value *) = rlens_from_tvm("TVMFFIStringFromByteArray");
  return text ? to_string(&(tvm_bytes){text, strlen(text)}, result) : 0;
}
