/* Notices throttling, and a change of power mode or clock, from what Linux shows of them. */
#include "harness.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>

/* The current frequency is not among them: a governor changes it for every burst of work. */
static const char *const PER_CORE[] = {"cpufreq/scaling_governor", "cpufreq/scaling_m??_freq",
                                       "thermal_throttle/*_throttle_count"};
static const char *const PER_BOARD[] = {
    SYSFS "/devices/system/cpu/online",   SYSFS "/class/devfreq/*/governor",
    SYSFS "/class/devfreq/*/m??_freq",    SYSFS "/kernel/nvpmodel_*_cap/emc*", /* Jetson */
    SYSFS "/class/hwmon/*/oc?_event_cnt", /* its throttling for too much current */
};
/* A Raspberry Pi's firmware flags, at their old and their present place. The low four bits are now.
 */
static const char *const FLAGS[] = {SYSFS "/devices/platform/soc*/*firmware/get_throttled",
                                    SYSFS "/devices/platform/firmware*/get_throttled",
                                    SYSFS "/class/hwmon/*/in0_lcrit_alarm"};
/* These do follow the load, so they are watched only while it is steady. */
static const char *const CLOCKS[] = {SYSFS "/class/devfreq/*/cur_freq",
                                     SYSFS "/kernel/debug/bpmp/debug/clk/emc/rate",
                                     SYSFS "/kernel/debug/clk/emc/clk_rate"};
/* Cooling devices that work by slowing a processor. */
static const char *const BRAKES[] = {"cpufreq", "devfreq", "balanced", "processor", "powerclamp"};
#define COUNT(array) (sizeof array / sizeof *array)

typedef struct {
  glob_t files;
  first_line *seen;
} watcher;

first_line rlens_read_line(const char *path) {
  first_line line = {0};
  int file = open(path, O_RDONLY);
  if (file >= 0 && read(file, line.text, sizeof line.text - 1) > 0)
    for (char *c = line.text; *c; c++)
      if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
        memset(c, 0, strlen(c));
  close(file);
  return line;
}

static void add_files(glob_t *files, const char *const *patterns, size_t count) {
  while (count--)
    glob(*patterns++, files->gl_pathc ? GLOB_APPEND : 0, NULL, files);
}

static void add_coolers(glob_t *files, int only_brakes) {
  char path[PATH_MAX];
  glob_t coolers = {0};
  glob(SYSFS "/class/thermal/cooling_device*", 0, NULL, &coolers);
  for (size_t i = 0; i < coolers.gl_pathc; i++) {
    snprintf(path, sizeof path, "%s/type", coolers.gl_pathv[i]);
    first_line type = rlens_read_line(path);
    int wanted = !only_brakes && !strcasestr(type.text, "fan"); /* a fan slows nothing down */
    for (size_t kind = 0; kind < COUNT(BRAKES); kind++)
      wanted |= strcasestr(type.text, BRAKES[kind]) != NULL;
    snprintf(path, sizeof path, "%s/cur_state", coolers.gl_pathv[i]);
    add_files(files, &(const char *){path}, wanted);
  }
  globfree(&coolers);
}

static void find_conditions(glob_t *files) {
  char path[PATH_MAX];
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  add_files(files, PER_BOARD, COUNT(PER_BOARD));
  add_files(files, FLAGS, COUNT(FLAGS));
  for (int core = 0; core < CPU_SETSIZE; core++)
    for (size_t i = 0; CPU_ISSET(core, &cores) && i < COUNT(PER_CORE); i++) {
      snprintf(path, sizeof path, SYSFS "/devices/system/cpu/cpu%d/%s", core, PER_CORE[i]);
      add_files(files, &(const char *){path}, 1);
    }
  add_coolers(files, 0);
}

static const char *within_sysfs(const char *path) { return path + strlen(SYSFS "/"); }

static const char *what_changed(watcher *w) {
  const char *changed = "";
  w->seen = w->seen ? w->seen : calloc(w->files.gl_pathc + 1, sizeof *w->seen);
  for (size_t i = 0; w->seen && i < w->files.gl_pathc; i++) {
    first_line line = rlens_read_line(w->files.gl_pathv[i]);
    if (strcmp(line.text, w->seen[i].text) != 0)
      changed = within_sysfs(w->files.gl_pathv[i]);
    w->seen[i] = line;
  }
  return changed;
}

const char *rlens_changed_condition(void) {
  static watcher conditions;
  if (!conditions.seen)
    find_conditions(&conditions.files);
  return what_changed(&conditions);
}

const char *rlens_changed_clock(void) {
  static watcher clocks;
  if (!clocks.seen)
    add_files(&clocks.files, CLOCKS, COUNT(CLOCKS));
  return what_changed(&clocks);
}

const char *rlens_throttled_now(void) {
  static glob_t files;
  static size_t flags, asked;
  if (!asked++) {
    add_files(&files, FLAGS, COUNT(FLAGS));
    flags = files.gl_pathc;
    add_coolers(&files, 1);
  }
  for (size_t i = 0; i < files.gl_pathc; i++) {
    long value = strtol(rlens_read_line(files.gl_pathv[i]).text, NULL, 16);
    if (i < flags ? value & 0xf : value > 0)
      return within_sysfs(files.gl_pathv[i]);
  }
  return "";
}
