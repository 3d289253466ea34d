/* What a GPU's driver says of it. Asking makes no context, so it holds nobody up. */
#include "gpu.h"

static const char *json_safe(char *text) { return text[strcspn(text, "\"\\")] = 0, text; }

static int attribute(const rlens_driver *driver, int which) {
  int value = 0;
  return driver->cuDeviceGetAttribute(&value, which, 0) ? 0 : value;
}

static void print_error(const rlens_driver *driver, int error, FILE *reply) {
  int (*get_name)(int, const char **) = dlsym(driver->library, "cuGetErrorName");
  const char *name = NULL;
  if (get_name)
    get_name(error, &name);
  fprintf(reply, "\"gpu_error\": [%d, \"%s\"], ", error, name ? name : "");
}

/* NVML comes with the driver, except on most Jetsons. */
static void print_nvml(const rlens_driver *driver, FILE *reply) {
  enum { SM_CLOCK = 1, LIST_TOO_SHORT = 7 };
  void *nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY), *device;
  if (!nvml)
    return;
  int (*start)(void) = dlsym(nvml, "nvmlInit_v2");
  int (*get_version)(char *, unsigned) = dlsym(nvml, "nvmlSystemGetDriverVersion");
  int (*get_bus)(char *, int, int) = dlsym(driver->library, "cuDeviceGetPCIBusId");
  int (*find)(const char *, void **) = dlsym(nvml, "nvmlDeviceGetHandleByPciBusId_v2");
  int (*get_clock)(void *, int, unsigned *) = dlsym(nvml, "nvmlDeviceGetClockInfo");
  int (*get_reasons)(void *, unsigned long long *) =
      dlsym(nvml, "nvmlDeviceGetCurrentClocksThrottleReasons");
  int (*get_users)(void *, unsigned *, void *) =
      dlsym(nvml, "nvmlDeviceGetComputeRunningProcesses");
  char text[96] = "";
  if (!start || start())
    return;
  if (get_version && !get_version(text, sizeof text - 1))
    fprintf(reply, "\"driver\": \"%s\", ", json_safe(text));
  if (!get_bus || !find || get_bus(text, sizeof text - 1, 0) || find(text, &device))
    return;
  unsigned mhz, users = 0;
  unsigned long long reasons;
  if (get_clock && !get_clock(device, SM_CLOCK, &mhz))
    fprintf(reply, "\"mhz\": %u, ", mhz);
  if (get_reasons && !get_reasons(device, &reasons))
    fprintf(reply, "\"throttle_reasons\": %llu, ", reasons);
  int status = get_users ? get_users(device, &users, NULL) : -1;
  if (!status || status == LIST_TOO_SHORT)
    fprintf(reply, "\"other_users\": %u, ", users);
}

void rlens_probe_gpu(FILE *reply) {
  static const struct {
    const char *name;
    int attribute, on_old_drivers;
  } limits[] = {{"multiprocessors", 16},
                {"threads_per_sm", 39},
                {"blocks_per_sm", 106, 32},
                {"shared_per_sm", 81},
                {"shared_per_block", 97, 48 << 10},
                {"registers_per_block", 12},
                {"registers_per_sm", 82},
                {"threads_per_block", 1}};
  enum { CLOCK_KHZ = 13, WATCHDOG = 17, COMPUTE_MODE = 20, MEMORY_KHZ = 36 };
  rlens_driver driver;
  char name[128] = "";
  int version, error;
  size_t memory;
  if ((error = rlens_open_driver(&driver)) || (error = driver.cuDriverGetVersion(&version)) ||
      (error = driver.cuDeviceGetName(name, sizeof name - 1, 0)) ||
      (error = driver.cuDeviceTotalMem_v2(&memory, 0))) {
    if (error != CUDA_NO_DEVICE)
      print_error(&driver, error, reply);
    return;
  }
  fprintf(reply, "\"gpu\": {\"name\": \"%s\", \"arch\": \"sm_%d%d\", \"cuda\": \"%d.%d\", ",
          json_safe(name), attribute(&driver, CUDA_MAJOR), attribute(&driver, CUDA_MINOR),
          version / 1000, version % 1000 / 10);
  for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
    int value = attribute(&driver, limits[i].attribute);
    fprintf(reply, "\"%s\": %d, ", limits[i].name, value ? value : limits[i].on_old_drivers);
  }
  fprintf(reply, "\"memory_bytes\": %zu}, \"gpu_state\": {", memory);
  print_nvml(&driver, reply);
  fprintf(reply,
          "\"max_mhz\": %d, \"memory_mhz\": %d, \"has_watchdog\": %s, \"compute_mode\": %d}, ",
          attribute(&driver, CLOCK_KHZ) / 1000, attribute(&driver, MEMORY_KHZ) / 1000,
          attribute(&driver, WATCHDOG) ? "true" : "false", attribute(&driver, COMPUTE_MODE));
}
