/* A mock libcuda. Its memory is the host's, and for a kernel it runs what gpus.py built from the
 * same source with threads.h, found by a hash of the code that it was given. Its clock moves only
 * when a kernel runs. MOCK_GPU is "name generation driver registers_per_block". */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
  void (*launch)(unsigned, unsigned, unsigned, void **);
  unsigned dynamic_bytes;
  float milliseconds, first_milliseconds; /* of a launch, and what the first one adds */
} function;

static char gpu_name[64] = "Mock";
static int generation = 80, driver = 12090, registers_per_block = 1 << 16;
static __thread void *context;
void *last_stream;
int launches;
double clock_milliseconds;

static void record(const char *line) {
  FILE *log = fopen(FOLDER "/log", "a");
  fprintf(log, "%s\n", line);
  fclose(log);
}

/* A test makes launches fail by writing an error's number to this file. */
static int planted_error(void) {
  int error = 0;
  FILE *file = fopen(FOLDER "/error", "r");
  if (file && fscanf(file, "%d", &error))
    fclose(file);
  return error;
}

int cuInit(unsigned flags) {
  if (getenv("MOCK_GPU"))
    sscanf(getenv("MOCK_GPU"), "%s %d %d %d", gpu_name, &generation, &driver, &registers_per_block);
  return 0;
}

int cuDriverGetVersion(int *version) { return *version = driver, 0; }
int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, gpu_name), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = 1 << 30, 0; }

int cuDeviceGetAttribute(int *value, int which, int device) {
  int known[107] = {[1] = 1024,
                    [12] = registers_per_block,
                    [16] = 2,
                    [39] = 2048,
                    [75] = generation / 10,
                    [76] = generation % 10,
                    [81] = 96 << 10,
                    [82] = 1 << 16,
                    [97] = (generation < 70 ? 48 : 96) << 10,
                    [106] = 16};
  *value = known[which];
  return which == 106 && driver < 11000;
}

int cuDevicePrimaryCtxRetain(void **made, int device) { return *made = gpu_name, 0; }
int cuCtxGetCurrent(void **current) { return *current = context, 0; }
int cuCtxSetCurrent(void *current) { return context = current, 0; }
int cuPointerGetAttribute(int *device, int which, void *memory) { return *device = 0, which != 9; }

/* As gpus.py has it: the bytes of PTX, or those of a cubin up to its table of sections. */
static uintptr_t hash_of(const char *image) {
  size_t size = memcmp(image, "\177ELF", 4) ? strlen(image) : *(const size_t *)(image + 0x28);
  uintptr_t hash = 0;
  for (size_t i = 0; i < size; i++)
    hash = hash * 257 % 0x7fffffffffffe7 + (unsigned char)image[i];
  return hash;
}

int cuModuleLoadData(void **module, const char *image) {
  if (!context)
    return 201;
  *module = (void *)hash_of(image);
  if (!memcmp(image, "\177ELF", 4))
    return record("cubin"), driver < 12000 ? 200 : 0;
  int major, minor, target;
  sscanf(strstr(image, ".version"), ".version %d.%d .target sm_%d", &major, &minor, &target);
  record("ptx");
  int newest = driver < 11000 ? 65 : (driver / 1000 - 4) * 10 + driver % 1000 / 10;
  return major * 10 + minor > newest ? 222 : target > generation ? 218 : 0;
}

int cuModuleGetFunction(function **found, void *module, const char *name) {
  char path[4096], symbol[128];
  snprintf(path, sizeof path, FOLDER "/%lx.so", (uintptr_t)module);
  snprintf(symbol, sizeof symbol, "launch_%s", name);
  void *library = dlopen(path, RTLD_NOW);
  *found = calloc(1, sizeof **found);
  (*found)->milliseconds = 1;
  FILE *times = fopen(strcat(path, ".times"), "r");
  if (times && fscanf(times, "%f %f", &(*found)->milliseconds, &(*found)->first_milliseconds))
    fclose(times);
  return library && ((*found)->launch = dlsym(library, symbol)) ? 0 : 500;
}

int cuFuncSetAttribute(function *f, int which, int value) {
  return f->dynamic_bytes = value, which != 8;
}

int cuLaunchKernel(function *f, unsigned blocks, unsigned y, unsigned z, unsigned threads,
                   unsigned ty, unsigned tz, unsigned shared, void *stream, void **parameters,
                   void **extra) {
  if (planted_error())
    return planted_error();
  if (!context || shared > f->dynamic_bytes || threads > 1024 || y * z * ty * tz != 1)
    return 1;
  last_stream = stream, launches++;
  clock_milliseconds += f->milliseconds + f->first_milliseconds, f->first_milliseconds = 0;
  f->launch(blocks, threads, shared, parameters);
  return 0;
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) ? 2 : 0;
}
int cuMemcpyHtoD_v2(void *to, const void *from, size_t n) { return memcpy(to, from, n), 0; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t n) { return memcpy(to, from, n), 0; }
int cuEventCreate(void **event, unsigned flags) { return *event = malloc(16), 0; }
int cuEventRecord(double *at, void *stream) { return *at = clock_milliseconds, 0; }
int cuEventSynchronize(void *event) { return 0; }
int cuEventElapsedTime(float *milliseconds, double *a, double *b) { return *milliseconds = *b - *a, 0; }
