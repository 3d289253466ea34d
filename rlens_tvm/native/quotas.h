/* The memory and CPU time that this process may use. A cgroup's limit holds for all below it. */
#pragma once

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#ifndef SYSFS
#define SYSFS "/sys"
#endif
#ifndef OWN_CGROUPS
#define OWN_CGROUPS "/proc/self/cgroup"
#endif

/* From lines such as "4:cpu,cpuacct:/a/b". Version 2's has an empty list of controllers. */
static inline void own_cgroup(const char *controller, char path[PATH_MAX]) {
  char line[PATH_MAX];
  FILE *file = fopen(OWN_CGROUPS, "r");
  for (*path = 0; file && fgets(line, sizeof line, file);) {
    char *rest = line;
    strsep(&rest, ":");
    for (char *list = strsep(&rest, ":"), *name; rest && (name = strsep(&list, ","));)
      if (!strcmp(name, controller))
        snprintf(path, PATH_MAX, "%.*s", (int)strcspn(rest, "\n"), rest);
  }
  if (file)
    fclose(file);
}

/* A file's number, over its second if it has two. "max", -1 and no file all give `otherwise`. */
static inline double cgroup_value(const char *folder, const char *name, double otherwise) {
  char path[2 * PATH_MAX];
  double value = 0, period = 1;
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "r");
  int found = file && fscanf(file, "%lf %lf", &value, &period) > 0 && value > 0;
  if (file)
    fclose(file);
  return found ? value / period : otherwise;
}

/* The lowest in our cgroup and those above it. Version 1 keeps a period in a file of its own. */
static inline double cgroup_limit(const char *controller, const char *name, const char *period) {
  char own[PATH_MAX], folder[PATH_MAX];
  own_cgroup(controller, own);
  int root = snprintf(folder, sizeof folder, SYSFS "/fs/cgroup/%s", controller);
  /* A container may be told its whole path, and be shown only the end of it. */
  for (const char *end = own;; end += 1 + strcspn(end + 1, "/")) {
    snprintf(folder + root, sizeof folder - root, "%s", end);
    if (!*end || !access(folder, F_OK))
      break;
  }
  for (double lowest = INFINITY;;) {
    double limit = cgroup_value(folder, name, INFINITY);
    limit /= period ? cgroup_value(folder, period, 1) : 1;
    lowest = MIN(lowest, limit);
    char *last = strrchr(folder + root, '/');
    if (!last)
      return lowest;
    *last = 0;
  }
}

static inline unsigned long long usable_memory(void) {
  double bytes = (double)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  struct rlimit space, data;
  if (!getrlimit(RLIMIT_AS, &space) && !getrlimit(RLIMIT_DATA, &data))
    bytes = MIN(bytes, MIN(space.rlim_cur, data.rlim_cur));
  double v1 = cgroup_limit("memory", "memory.limit_in_bytes", NULL);
  double v2 = cgroup_limit("", "memory.max", NULL);
  return MIN(bytes, MIN(v1, v2));
}

/* How many cores' worth of time there is, which may be a fraction. */
static inline double usable_cpus(void) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  double count = CPU_COUNT(&cores);
  double v1 = cgroup_limit("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us");
  double v2 = cgroup_limit("", "cpu.max", NULL);
  return MIN(count, MIN(v1, v2));
}
