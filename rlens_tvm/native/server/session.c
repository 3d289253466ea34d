/* Runs TVM's server loop, and gives it the functions that work on a session's files. */
#include "../ffi.h"
#include "server.h"

#include <glob.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>

static struct {
  int (*create)(void *self, tvm_function *body, void (*deleter)(void *), void **function);
  int (*get)(const tvm_bytes *name, void **function);
  int (*set)(const tvm_bytes *name, void *function, int replace);
  tvm_function *call;
  int (*string)(const tvm_bytes *text, tvm_value *value);
  void (*raise)(const char *kind, const char *message);
  void *server_loop, *load_file;
} tvm;
static const char *session_folder;

static tvm_bytes bytes(const char *text) { return (tvm_bytes){text, strlen(text)}; }

static void *need(void *found) {
  const char *cause = dlerror();
  if (!found)
    fail(FAILURE, "cannot load TVM's runtime: %s", cause ? cause : "it has no RPC server");
  return found;
}

static void *global(const char *name) {
  void *function = NULL;
  tvm_bytes key = bytes(name);
  tvm.get(&key, &function);
  return need(function);
}

/* Text or bytes, which come by pointer, inside a small value, or as an object. Empty otherwise. */
static tvm_bytes contents(const tvm_value *value) {
  enum { SMALL_STRING = 11, SMALL_BYTES, STRING = 65, BYTES };
  switch (value->type) {
  case TVM_C_STRING:
    return bytes(value->text);
  case TVM_BYTES:
    return *value->bytes;
  case SMALL_STRING:
  case SMALL_BYTES:
    return (tvm_bytes){(const char *)&value->integer, value->length};
  case STRING:
  case BYTES:
    return *(const tvm_bytes *)(value->text + TVM_OBJECT_HEAD);
  }
  return bytes("");
}

static int refuse(const char *message) { return tvm.raise("ValueError", message), -1; }

static int path_of(const tvm_value *name, char path[PATH_MAX]) {
  return snprintf(path, PATH_MAX, "%s/%s", session_folder, contents(name).data) < PATH_MAX;
}

static int workpath(void *self, const tvm_value *args, int32_t count, tvm_value *result) {
  char path[PATH_MAX];
  if (count != 1 || !path_of(args, path))
    return refuse("expected one file name");
  tvm_bytes text = bytes(path);
  return tvm.string(&text, result);
}

/* TVM's own takes no notice of a write that fails. */
static int upload(void *self, const tvm_value *args, int32_t count, tvm_value *result) {
  char path[PATH_MAX], message[PATH_MAX + 100];
  if (count != 2 || !path_of(args, path))
    return refuse("expected a file's name and its content");
  tvm_bytes content = contents(args + 1);
  FILE *file = fopen(path, "wb");
  int written = file && fwrite(content.data, 1, content.size, file) == content.size;
  if (file && fclose(file) == 0 && written)
    return 0;
  snprintf(message, sizeof message, "cannot write %s: %s", path, strerror(errno));
  return refuse(message);
}

static bool succeeds(char *const *command) {
  pid_t child;
  int status = 1;
  return !posix_spawnp(&child, *command, NULL, NULL, command, environ) &&
         waitpid(child, &status, 0) == child && !status;
}

/* MetaSchedule uploads its objects in a .tar. As with TVM's own server, this needs tar and cc. */
static bool link_archive(char *path) {
  char folder[PATH_MAX], archive[PATH_MAX];
  strcpy(archive, path);
  if (snprintf(folder, sizeof folder, "%s.XXXXXX", archive) >= PATH_MAX || !mkdtemp(folder))
    return false;
  strcat(path, ".so");
  glob_t words = {.gl_offs = 4};
  bool linked = succeeds((char *[]){"tar", "-xf", archive, "-C", folder, NULL}) && !chdir(folder) &&
                !glob("./*.o", GLOB_DOOFFS, NULL, &words);
  if (linked)
    linked = succeeds(
        memcpy(words.gl_pathv, (char *[]){"cc", "-shared", "-o", path}, sizeof(char *[4])));
  return !chdir(session_folder) && linked;
}

static int load_module(void *self, const tvm_value *args, int32_t count, tvm_value *result) {
  char path[PATH_MAX];
  if (count != 1 || !path_of(args, path))
    return refuse("expected one file name");
  if (!strcmp(strrchr(path, '.') ?: "", ".tar") && !link_archive(path))
    return refuse(
        "cannot link the .tar; that needs tar and cc on the device, or else upload a .so");
  return tvm.call(tvm.load_file, &(tvm_value){TVM_C_STRING, .text = path}, 1, result);
}

/* For MetaSchedule's own runner: floats from 1 to 2, and integers that suit any index. */
static int fill_for_measure(void *self, const tvm_value *args, int32_t count, tvm_value *result) {
  bool is_object = count == 1 && args->type == TVM_TENSOR;
  const tvm_tensor *t =
      count == 1 ? (const void *)(args->text + is_object * TVM_OBJECT_HEAD) : NULL;
  if (!t || !(is_object || args->type == TVM_TENSOR_POINTER) || t->device != TVM_CPU)
    return refuse("expected one tensor on the CPU");
  enum { FLOAT = 2, BFLOAT = 4 };
  int mantissa = t->code == BFLOAT  ? 7
                 : t->code != FLOAT ? 0
                 : t->bits == 16    ? 10
                 : t->bits == 32    ? 23
                                    : 52;
  int64_t elements = t->lanes;
  for (int axis = 0; axis < t->rank; axis++)
    elements *= t->shape[axis];
  char *data = memset((char *)t->data + t->byte_offset, 0, (elements * t->bits + 7) / 8);
  for (int64_t n = 0; mantissa && n < elements; n++) {
    uint64_t two = 1ull << (t->bits - 2),
             bits = two - 1 - (n * 0x9e3779b97f4a7c15ull >> (64 - mantissa));
    memcpy(data + n * t->bits / 8, &bits, t->bits / 8);
  }
  return 0;
}

static void define(const char *name, tvm_function *body) {
  void *function;
  tvm_bytes key = bytes(name);
  tvm.create(NULL, body, NULL, &function);
  tvm.set(&key, function, 1);
}

void load_runtime(void) {
  void *ffi = need(dlopen("libtvm_ffi.so", RTLD_NOW | RTLD_GLOBAL));
  need(dlopen("libtvm_runtime.so", RTLD_NOW | RTLD_GLOBAL));
  tvm.create = need(dlsym(ffi, "TVMFFIFunctionCreate"));
  tvm.get = need(dlsym(ffi, "TVMFFIFunctionGetGlobal"));
  tvm.set = need(dlsym(ffi, "TVMFFIFunctionSetGlobal"));
  tvm.call = need(dlsym(ffi, "TVMFFIFunctionCall"));
  tvm.string = need(dlsym(ffi, "TVMFFIStringFromByteArray"));
  tvm.raise = need(dlsym(ffi, "TVMFFIErrorSetRaisedFromCStr"));
  tvm.server_loop = global("rpc.ServerLoop");
  tvm.load_file = global("ffi.ModuleLoadFromFile");
  define("tvm.rpc.server.workpath", workpath);
  define("tvm.rpc.server.upload", upload);
  define("tvm.rpc.server.load_module", load_module);
  define("tvm.contrib.random.random_fill_for_measure", fill_for_measure);
}

void run_session(int socket, const char *folder) {
  session_folder = folder;
  signal(SIGXFSZ, SIG_IGN); /* the write then fails, and can be named */
  tvm_value result = {0};
  _exit(tvm.call(tvm.server_loop, &(tvm_value){TVM_INT, .integer = socket}, 1, &result) != 0);
}
