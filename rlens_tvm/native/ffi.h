/* The little that we need of TVM's C calling convention, so that nothing here links to TVM. */
#pragma once

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

enum { TVM_INT = 1, TVM_C_STRING = 8, TVM_BYTES = 9 };

typedef struct {
  const char *data;
  size_t size;
} tvm_bytes;

typedef struct {
  int32_t type, length; /* of small text or bytes */
  union {
    int64_t integer;
    const char *text;
    const tvm_bytes *bytes;
  };
} tvm_value;

/* It returns 0, or -1 after it has raised an error. */
typedef int tvm_function(void *self, const tvm_value *args, int32_t count, tvm_value *result);

/* A function of the runtime that has loaded us, or null. */
static inline void *rlens_from_tvm(const char *symbol) {
  static void *library;
  library = library ? library : dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(library, symbol);
}
