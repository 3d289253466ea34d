/* rlens_tvm._native: calls a kernel on Python buffers. ctypes would cost more than a small kernel.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cpu.h"
#include "runtime.h"

#include <pthread.h>
#include <stdlib.h>

#define MAX_TENSORS 16
#define MAX_RANK 8

/* runtime/kernel.py builds this as a bytes object. */
typedef struct {
  rlens_entry pack, run;
  int64_t packed_bytes, scratch_bytes, threads, phases, tensor_count, inputs;
  struct {
    int64_t is_packed, format, rank, shape[MAX_RANK];
  } tensors[MAX_TENSORS];
} plan;

/* Each calling thread has its own, so calls from several threads neither clash nor wait. */
typedef struct {
  rlens_pool *pool;
  char *memory;
  size_t bytes;
} workspace;

static pthread_key_t workspace_key;

static void free_workspace(void *pointer) {
  workspace *w = pointer;
  if (w->pool)
    rlens_pool_destroy(w->pool);
  rlens_free(w->memory, w->bytes);
  free(w);
}

static workspace *get_workspace(size_t bytes) {
  workspace *w = pthread_getspecific(workspace_key);
  if (!w && (w = calloc(1, sizeof *w)))
    pthread_setspecific(workspace_key, w);
  if (!w || (!w->pool && !(w->pool = rlens_pool_create())))
    return NULL;
  if (!w->memory || w->bytes < bytes) {
    rlens_free(w->memory, w->bytes);
    w->memory = rlens_alloc(w->bytes = bytes);
  }
  return w->memory ? w : NULL;
}

/* Takes a view of `object` if the kernel can use it as tensor `index` just as it is. */
static int view_tensor(const plan *p, int index, PyObject *object, Py_buffer *view) {
  int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (index >= p->inputs) * PyBUF_WRITABLE;
  if (PyObject_GetBuffer(object, view, flags) < 0) {
    PyErr_Clear();
    return 0;
  }
  int fits = view->format[0] == p->tensors[index].format && !view->format[1] &&
             view->ndim == p->tensors[index].rank && (uintptr_t)view->buf % view->itemsize == 0;
  for (int axis = 0; fits && axis < view->ndim; axis++)
    fits = view->shape[axis] == p->tensors[index].shape[axis];
  if (!fits)
    PyBuffer_Release(view);
  return fits;
}

static int overlap(const Py_buffer *a, const Py_buffer *b) {
  const char *x = a->buf, *y = b->buf;
  return x < y + b->len && y < x + a->len;
}

/* Packs the weights unless `packed` holds them, and runs the kernel unless `only_pack`. */
static int launch(const plan *p, void *const *tensors, void *packed, int only_pack) {
  size_t scratch_bytes = p->scratch_bytes * p->threads;
  workspace *w = get_workspace(scratch_bytes + (packed ? 0 : p->packed_bytes));
  if (!w)
    return 0;
  rlens_job job = {p->pack,   tensors,          packed ? packed : w->memory + scratch_bytes,
                   w->memory, p->scratch_bytes, p->threads,
                   p->phases};
  Py_BEGIN_ALLOW_THREADS;
  if (p->packed_bytes && (only_pack || !packed))
    rlens_pool_run(w->pool, &job);
  job.entry = p->run;
  if (!only_pack)
    rlens_pool_run(w->pool, &job);
  Py_END_ALLOW_THREADS;
  return 1;
}

/* run(plan, packed or None, *tensors) -> False if a tensor first needs converting or refusing. */
static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  const plan *p = (const plan *)PyBytes_AsString(args[0]);
  void *packed = args[1] == Py_None ? NULL : PyCapsule_GetPointer(args[1], NULL);
  Py_buffer views[MAX_TENSORS];
  void *tensors[MAX_TENSORS] = {0};
  int held = 0, ready = count - 2 == p->tensor_count;
  for (int i = 0; ready && i < p->tensor_count; i++) {
    if (!(packed && p->tensors[i].is_packed) &&
        (ready = view_tensor(p, i, args[2 + i], &views[held])))
      tensors[i] = views[held++].buf;
    for (int other = 0; ready && i >= p->inputs && other < held - 1; other++)
      ready = !overlap(&views[other], &views[held - 1]);
  }
  int launched = ready && launch(p, tensors, packed, 0);
  while (held)
    PyBuffer_Release(&views[--held]);
  return ready && !launched ? PyErr_NoMemory() : PyBool_FromLong(ready);
}

static void free_packed(PyObject *capsule) {
  rlens_free(PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule));
}

/* pack(plan, *weights) -> the packed weights, for run(). */
static PyObject *pack(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  const plan *p = (const plan *)PyBytes_AsString(args[0]);
  Py_buffer views[MAX_TENSORS];
  void *tensors[MAX_TENSORS] = {0};
  int held = 0, ready = 1;
  for (int i = 0; ready && i < p->inputs; i++)
    if (p->tensors[i].is_packed &&
        (ready = 1 + held < count && view_tensor(p, i, args[1 + held], &views[held])))
      tensors[i] = views[held++].buf;
  void *packed = ready ? rlens_alloc(p->packed_bytes) : NULL;
  int launched = packed && launch(p, tensors, packed, 1);
  while (held)
    PyBuffer_Release(&views[--held]);
  if (!ready)
    return PyErr_Format(PyExc_ValueError, "the weights do not fit the kernel");
  PyObject *capsule = launched ? PyCapsule_New(packed, NULL, free_packed) : PyErr_NoMemory();
  if (capsule)
    PyCapsule_SetContext(capsule, (void *)p->packed_bytes);
  else
    rlens_free(packed, p->packed_bytes);
  return capsule;
}

static PyObject *cpu_words(PyObject *module, PyObject *unused) {
  rlens_cpu_words words;
  rlens_read_cpu(words);
  return PyBytes_FromStringAndSize((const char *)words, sizeof words);
}

static PyMethodDef methods[] = {{"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
                                {"pack", (PyCFunction)(void (*)(void))pack, METH_FASTCALL, NULL},
                                {"cpu_words", cpu_words, METH_NOARGS, NULL},
                                {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__native(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};
  pthread_key_create(&workspace_key, free_workspace);
  return PyModule_Create(&definition);
}
