/* A mock libcuda. Its memory is the host's, and for a kernel it runs what gpus.py built from the
 * same source with threads.h, found by a hash of the code that it was given. Its clock moves only
 * when a kernel runs. MOCK_GPU is "name generation driver registers_per_block compute_mode
 * cuInit's_error". It stands in for NVML too. NEWEST_CALLS leaves out what an old driver lacks. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

typedef struct {
  void (*launch)(unsigned, unsigned, unsigned, void **);
  unsigned dynamic_bytes, parameters, last_run, resets;
  float milliseconds, first_milliseconds; /* of a launch, and what the first one adds */
} function;

static char gpu_name[64] = "Mock";
static int generation = 80, driver = 12090, registers_per_block = 1 << 16;
static int compute_mode, init_error;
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
    sscanf(getenv("MOCK_GPU"), "%s %d %d %d %d %d", gpu_name, &generation, &driver,
           &registers_per_block, &compute_mode, &init_error);
  return init_error;
}

int cuGetErrorName(int error, const char **name) {
  return *name = error == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL, !*name;
}

int cuDriverGetVersion(int *version) { return *version = driver, 0; }
int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, gpu_name), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = 1 << 30, 0; }

int cuDeviceGetAttribute(int *value, int which, int device) {
  int known[107] = {[1] = 1024,
                    [12] = registers_per_block,
                    [13] = 1410000,
                    [16] = 2,
                    [20] = compute_mode,
                    [36] = 1215000,
                    [38] = 4096,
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

int cuDevicePrimaryCtxRetain(void **made, int device) {
  static pid_t owner;
  if (owner != getpid() && compute_mode && flock(creat(FOLDER "/owner", 0600), LOCK_EX | LOCK_NB))
    return 46;
  if (owner != getpid())
    record("context");
  return owner = getpid(), *made = gpu_name, 0;
}
int cuCtxGetDevice(int *device) { return *device = 0, 0; }
int cuCtxGetCurrent(void **current) { return *current = context, 0; }
int cuCtxSetCurrent(void *current) { return context = current, 0; }

/* A reset ends every allocation and function, and the next context has the same address. */
static unsigned resets;
int cuDevicePrimaryCtxReset(int device) { return resets++, 0; }

typedef struct buffer {
  void *memory;
  uint64_t id, resets;
  struct buffer *next;
} buffer;
static buffer *buffers;
int allocations;

int cuPointerGetAttribute(void *value, int which, void *memory) {
  for (buffer *b = buffers; b && which == 7; b = b->next)
    if (b->memory == memory && b->resets == resets)
      return *(uint64_t *)value = b->id, 0;
  return which == 9 ? *(int *)value = 0 : 1;
}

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
  if (strstr(image, ".entry digest("))
    return getenv("MOCK_NO_JIT") ? 221 : 0;
  int major, minor, target;
  sscanf(strstr(image, ".version"), ".version %d.%d .target sm_%d", &major, &minor, &target);
  record("ptx");
  int newest = driver < 11000 ? 65 : (driver / 1000 - 4) * 10 + driver % 1000 / 10;
  return major * 10 + minor > newest ? 222 : target > generation ? 218 : 0;
}

/* The harness's own kernel, with a hash that is as good for a test. */
static void digest(unsigned blocks, unsigned threads, unsigned shared, void **parameters) {
  uint32_t *words = *(void **)parameters[0], *masks = parameters[2];
  uint64_t count = *(uint64_t *)parameters[1], *sums = *(void **)parameters[3];
  for (uint64_t i = 0; i < count; i++) {
    sums[0] = sums[0] * 0x100000001b3 + words[i];
    for (int half = 0; half < 2; half++)
      sums[1] += masks[half] && (words[i] & masks[half]) == masks[half];
  }
  if (count == 4096)
    record("chilled");
}

static function digest_function = {digest};

int cuModuleGetFunction(function **found, void *module, const char *name) {
  if (!strcmp(name, "digest"))
    return *found = &digest_function, 0;
  char path[4096], symbol[128], count[144];
  snprintf(path, sizeof path, FOLDER "/%lx.so", (uintptr_t)module);
  snprintf(symbol, sizeof symbol, "launch_%s", name);
  void *library = dlopen(path, RTLD_NOW);
  *found = calloc(1, sizeof **found);
  unsigned *parameters = library ? dlsym(library, strcat(strcpy(count, symbol), "_takes")) : NULL;
  (*found)->parameters = parameters ? *parameters : 0;
  (*found)->milliseconds = 1, (*found)->resets = resets;
  FILE *times = fopen(strcat(path, ".times"), "r");
  if (times && fscanf(times, "%f %f", &(*found)->milliseconds, &(*found)->first_milliseconds))
    fclose(times);
  return library && ((*found)->launch = dlsym(library, symbol)) ? 0 : 500;
}

int cuFuncSetAttribute(function *f, int which, int value) {
  return f->dynamic_bytes = value, which != 8;
}

typedef struct node {
  function *f;
  unsigned blocks, threads, shared;
  void *values[9];
  struct node *next;
  void (*destroy)(void *); /* in a graph's first node, with values[0]: its one user object */
} node;
static node *captured, **capturing;
static uint64_t captures;
static __thread int capture_mode;
void *last_arguments[9];
static unsigned checks; /* of the harness, which fills the output with NaN before each */

/* A launch that is not in a graph takes the host 5 µs. */
static void run(function *f, unsigned blocks, unsigned threads, unsigned shared, void **parameters,
                int in_graph) {
  launches++;
  float own = f->milliseconds + f->first_milliseconds;
  clock_milliseconds += own < 0.005 && !in_graph ? 0.005 : own, f->first_milliseconds = 0;
  /* Threads are slow to start, so what is only being timed is not computed. */
  if (f == &digest_function || (!in_graph && (last_stream != &captured || f->last_run != checks)))
    f->launch(blocks, threads, shared, parameters);
  f->last_run = checks;
}

int cuStreamCreate(void **stream, unsigned flags) { return *stream = &captured, 0; }
int cuStreamBeginCapture_v2(void *stream, int mode) {
  return captures++, captured = calloc(1, sizeof *captured), capturing = &captured->next, 0;
}
int cuStreamIsCapturing(void *stream, int *status) { return *status = !!capturing, 0; }
#if NEWEST_CALLS >= 10010
int cuThreadExchangeStreamCaptureMode(int *mode) {
  int old = capture_mode;
  return capture_mode = *mode, *mode = old, 0;
}
int cuStreamGetCaptureInfo(void *stream, int *status, uint64_t *id) {
  return *status = !!capturing, *id = captures, 0;
}
#endif
#if NEWEST_CALLS >= 11030
int cuStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, node **graph) {
  return *graph = captured, cuStreamGetCaptureInfo(stream, status, id);
}
int cuUserObjectCreate(node **made, void *data, void (*destroy)(void *), int count, int flags) {
  *made = malloc(sizeof **made);
  return **made = (node){.values = {data}, .destroy = destroy}, count != 1 || flags != 1;
}
int cuGraphRetainUserObject(node *graph, node *object, int count, int flags) {
  if (graph->destroy || count != 1 || flags != 1)
    return 1;
  return graph->destroy = object->destroy, graph->values[0] = object->values[0], 0;
}
#endif
int cuStreamEndCapture(void *stream, node **graph) {
  return *graph = captured, capturing = NULL, 0;
}
int cuGraphInstantiate(node **made, node *graph) { return *made = graph, 0; }
int cuGraphDestroy(node *graph) { return 0; }
int cuGraphExecDestroy(node *graph) {
  if (graph->destroy)
    graph->destroy(graph->values[0]);
  return 0;
}
int cuGraphLaunch(node *n, void *stream) {
  for (void *parameters[9]; (n = n->next);) {
    for (int i = 0; i < 9; i++)
      parameters[i] = &n->values[i];
    run(n->f, n->blocks, n->threads, n->shared, parameters, 1);
  }
  return 0;
}

int cuLaunchKernel(function *f, unsigned blocks, unsigned y, unsigned z, unsigned threads,
                   unsigned ty, unsigned tz, unsigned shared, void *stream, void **parameters,
                   void **extra) {
  if (planted_error())
    return planted_error();
  if (!context || shared > f->dynamic_bytes || threads > 1024 || y * z * ty * tz != 1)
    return 1;
  if (f != &digest_function && f->resets != resets)
    return 400;
  last_stream = stream;
  for (unsigned i = 0; i < f->parameters; i++)
    last_arguments[i] = *(void **)parameters[i];
  if (!capturing)
    return run(f, blocks, threads, shared, parameters, 0), 0;
  node *n = *capturing = calloc(1, sizeof *n);
  *n = (node){f, blocks, threads, shared};
  memcpy(n->values, last_arguments, sizeof n->values);
  return capturing = &n->next, 0;
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
  if (capturing && capture_mode != 2)
    return 900;
  if (posix_memalign(memory, 256, bytes))
    return 2;
  buffer *b = malloc(sizeof *b);
  *b = (buffer){*memory, ++allocations, resets, buffers};
  return buffers = b, 0;
}
int cuMemFree_v2(void *memory) { return free(memory), 0; }
int cuMemsetD8_v2(void *to, unsigned char byte, size_t n) {
  return checks += byte == 0xff, memset(to, byte, n), 0;
}
int cuMemcpyHtoD_v2(void *to, const void *from, size_t n) { return memcpy(to, from, n), 0; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t n) { return memcpy(to, from, n), 0; }
int cuEventCreate(void **event, unsigned flags) { return *event = malloc(16), 0; }
int cuEventRecord(double *at, void *stream) { return *at = clock_milliseconds, 0; }
int cuEventSynchronize(void *event) { return 0; }
int cuEventElapsedTime(float *milliseconds, double *a, double *b) {
  return *milliseconds = *b - *a, 0;
}

int cuDeviceGetPCIBusId(char *text, int size, int device) { return strcpy(text, "0:1:0.0"), 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return strcpy(text, "575.57"), 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) {
  return strcmp(bus, "0:1:0.0");
}
int nvmlDeviceGetClockInfo(void *device, int kind, unsigned *mhz) { return *mhz = 705, kind != 1; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, uint64_t *bits) {
  return *bits = 0x21, 0;
}
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return *count = 2, 7; }
