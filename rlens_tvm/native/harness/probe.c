/* What a device says about itself. farm/probe.py makes sense of it. */
#include "../cpu.h"
#include "../ffi.h"
#include "../quotas.h"
#include "modes.h"

#include <gnu/libc-version.h>
#include <limits.h>
#include <sys/utsname.h>

#define CPUS SYSFS "/devices/system/cpu"

static void print_file(FILE *reply, const char *name, const char *path) {
  fprintf(reply, "\"%s\": \"%s\", ", name, rlens_read_line(path).text);
}

static void print_cores(FILE *reply) {
  static const char *const files[][2] = {{"governor", "cpufreq/scaling_governor"},
                                         {"midr", "regs/identification/midr_el1"},
                                         {"l1", "cache/index0/size"},
                                         {"l2", "cache/index2/size"}};
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  fputs("\"cores\": [", reply);
  for (int core = 0, printed = 0; core < CPU_SETSIZE; core++) {
    if (!CPU_ISSET(core, &cores))
      continue;
    fputs(printed++ ? ", {" : "{", reply);
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
      char path[PATH_MAX];
      snprintf(path, sizeof path, CPUS "/cpu%d/%s", core, files[i][1]);
      print_file(reply, files[i][0], path);
    }
    fprintf(reply, "\"id\": %d}", core);
  }
  fputs("], ", reply);
}

static void print_runtime(FILE *reply) {
  uint32_t version[3] = {0};
  void (*get_version)(uint32_t *) = rlens_from_tvm("TVMFFIGetVersion");
  if (get_version)
    get_version(version);
  fprintf(reply, "\"ffi\": \"%u.%u.%u\", ", version[0], version[1], version[2]);
}

/* The host asks this of itself, in farm/binaries.py. */
__attribute__((visibility("default"))) double rlens_usable_cpus(void) { return usable_cpus(); }

static int says_qemu(void) {
#if defined(__x86_64__)
  uint32_t words[4];
  __cpuid(0x40000000, words[0], words[1], words[2], words[3]);
  return memcmp(words + 1, "TCGTCGTCGTCG", 12) == 0;
#else
  return 0;
#endif
}

void rlens_probe(FILE *reply) {
  struct utsname system;
  uname(&system);
  fprintf(reply, "{\"arch\": \"%s\", \"glibc\": \"%s\", \"says_qemu\": %d, ", system.machine,
          gnu_get_libc_version(), says_qemu());
  /* qemu-user answers uname with the guest's architecture, but leaves these two files alone. */
  print_file(reply, "kernel_arch", "/proc/sys/kernel/arch");
  print_file(reply, "modalias", CPUS "/modalias");
  print_file(reply, "boot_id", "/proc/sys/kernel/random/boot_id");
  print_cores(reply);
  fprintf(reply, "\"millicores\": %.0f, ", 1000 * usable_cpus());
  print_runtime(reply);
  rlens_probe_gpu(reply);
  fprintf(reply,
          "\"memory_bytes\": %llu, \"l1_bytes\": %ld, \"l2_bytes\": %ld, "
          "\"cycle_counter\": %d, \"cpu_words\": [",
          usable_memory(), sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE),
          rlens_open_cycle_counter() >= 0);
  rlens_cpu_words words;
  rlens_read_cpu(words);
  for (size_t i = 0; i < sizeof words / sizeof *words; i++)
    fprintf(reply, "%s%u", i ? ", " : "", words[i]);
  fprintf(reply, "]}");
}
