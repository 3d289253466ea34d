/* Runs TVM's server loop, and gives it the functions that work on a session's files. */
#include "../ffi.h"
#include "server.h"

#include <signal.h>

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
  enum { SMALL_STRING = 11, SMALL_BYTES, STRING = 65, BYTES, HEADER = 24 };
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
    return *(const tvm_bytes *)(value->text + HEADER);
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

static int load_module(void *self, const tvm_value *args, int32_t count, tvm_value *result) {
  tvm_value path = {0};
  return workpath(self, args, count, &path) ? -1 : tvm.call(tvm.load_file, &path, 1, result);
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
}

void run_session(int socket, const char *folder) {
  session_folder = folder;
  signal(SIGXFSZ, SIG_IGN); /* the write then fails, and can be named */
  tvm_value result = {0};
  _exit(tvm.call(tvm.server_loop, &(tvm_value){TVM_INT, .integer = socket}, 1, &result) != 0);
}
