/* What the server tells its tracker of itself, for `devices list`. A run asks the harness instead.
 */
#include "../cpu.h"
#include "../quotas.h"
#include "server.h"

#include <glob.h>
#include <sys/utsname.h>

/* From the first file that matches, in characters that need no quoting. */
static void print_name(FILE *json, const char *field, const char *pattern, const char *before) {
  char format[64], name[64] = "";
  glob_t found = {0};
  FILE *file = glob(pattern, 0, NULL, &found) ? NULL : fopen(found.gl_pathv[0], "r");
  snprintf(format, sizeof format, "%s %%63[-A-Za-z0-9 .+()/]", before);
  if (file) {
    fscanf(file, format, name);
    fclose(file);
  }
  globfree(&found);
  fprintf(json, "\"%s\": \"%s\", ", field, name);
}

const char *describe_device(void) {
  static char text[1024];
  FILE *json = fmemopen(text, sizeof text - 1, "w");
  struct utsname system;
  rlens_cpu_words words;
  int cores = usable_cpus();
  uname(&system);
  rlens_read_cpu(words);
  fprintf(json, "{\"arch\": \"%s\", \"cores\": %d, \"memory_bytes\": %llu, \"secret\": %s, ",
          system.machine, cores ? cores : 1, usable_memory(), has_secret() ? "true" : "false");
  print_name(json, "board", "/sys/firmware/devicetree/base/model", "");
  print_name(json, "gpu", "/proc/driver/nvidia/gpus/*/information", "Model:");
  for (size_t i = 0; i < sizeof words / sizeof *words; i++)
    fprintf(json, "%s%u", i ? "," : "\"cpu_words\": [", words[i]);
  fputs("]}", json);
  fclose(json);
  return text;
}
