/* The little that we need of TVM's C calling convention, so that nothing here links to TVM. */
#pragma once

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

enum { TVM_INT = 1, TVM_TENSOR_POINTER = 7, TVM_C_STRING, TVM_BYTES, TVM_TENSOR = 70 };
enum { TVM_CPU = 1, TVM_OBJECT_HEAD = 24 };

typedef struct { /* DLPack's */
  void *data;
  int32_t device, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} tvm_tensor;

typedef struct {
  void *barrier;
  int32_t tasks;
} tvm_team;
typedef int tvm_task(int task, const tvm_team *team, void *argument);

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
