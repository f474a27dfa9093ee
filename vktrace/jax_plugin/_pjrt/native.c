/* The functions that jaxlib calls: PJRT's table.
 *
 * Getters, destroys and events are answered in C, without the interpreter. jaxlib calls them while it holds
 * its own locks, while an exception unwinds and after Python has exited, and several times for each array.
 * Everything else goes to a method of `server`, in server.py.
 *
 * The files of c/ are parts of this one, so that all their functions can be static. Each uses only those before it. */

#include <Python.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "records.h"

#include "c/basics.h"
#include "c/errors.h"
#include "c/interpreter.h"
#include "c/events.h"
#include "c/layouts.h"
#include "c/buffers.h"
#include "c/executables.h"
#include "c/getters.h"

/* ---- The table */

enum { LAYOUTS_EXTENSION = 4 };

static struct {
    size_t size;
    int kind;
    void *next, *destroy, *text, *of_client, *of_buffer, *of_topology, *of_outputs, *of_inputs;
} layouts = {sizeof layouts, LAYOUTS_EXTENSION, NULL, succeed, layout_text, default_layout, buffer_layout,
             unimplemented, output_layouts, input_layouts};

static struct { Header header; struct { Header header; int major, minor; } version; void *functions[138]; } api = {
    {sizeof api, &layouts}, {{sizeof api.version}, 0, 114}, {
#include "c/table.h"
}};

/* ---- The module */

static PyObject *py_start(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "Ok", &server, &main_thread)) return NULL;
    Py_INCREF(server); /* For good: it owns the records, and jaxlib outlives the interpreter. */
    for (size_t i = 0; i < sizeof api.functions / sizeof *api.functions; i++)
        if (!api.functions[i]) api.functions[i] = unimplemented;
    return PyCapsule_New(&api, "pjrt_c_api", NULL);
}

static PyObject *py_prepare(PyObject *module, PyObject *address) {
    Device *device = PyLong_AsVoidPtr(address);
    if (!device) return NULL;
    for (size_t i = 0; i < device->memories.count; i++)
        ((Memory *const *)device->memories.items)[i]->functions = &memory_functions;
    device->alone = device;
    device->alarm = PyThread_allocate_lock();
    PyThread_acquire_lock(device->alarm, WAIT_LOCK);
    Py_RETURN_NONE;
}

static PyObject *py_earliest_watched(PyObject *module, PyObject *address) {
    Device *device = PyLong_AsVoidPtr(address);
    if (!device) return NULL;
    uint64_t earliest = UINT64_MAX;
    Py_BEGIN_ALLOW_THREADS
    lock();
    if (!device->watches) {
        device->is_asleep = true;
        unlock();
        PyThread_acquire_lock(device->alarm, WAIT_LOCK);
        lock();
    }
    for (Watch *each = device->watches; each; each = each->next)
        if (each->event.serial < earliest) earliest = each->event.serial;
    unlock();
    Py_END_ALLOW_THREADS
    return PyLong_FromUnsignedLongLong(earliest);
}

static PyObject *py_notify(PyObject *module, PyObject *arguments) {
    PyObject *address, *failure;
    unsigned long long completed;
    if (!PyArg_ParseTuple(arguments, "OKO", &address, &completed, &failure)) return NULL;
    Device *device = PyLong_AsVoidPtr(address);
    Watch *due = NULL;
    lock();
    for (Watch **link = &device->watches, *each; (each = *link);) {
        if (failure == Py_None && each->event.serial > completed) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        each->next = due;
        due = each;
    }
    unlock();
    for (Watch *each; (each = due); free(each)) {
        due = each->next;
        if (failure != Py_None) PyErr_SetObject((PyObject *)Py_TYPE(failure), failure);
        else if (each->event.download) Py_XDECREF(PyObject_CallMethod(server, "download", "O", each->event.download));
        Error *error = PyErr_Occurred() ? take_exception() : NULL;
        Py_XDECREF(each->event.download);
        /* The callback takes jaxlib's locks, whose holders may be waiting for the interpreter. */
        Py_BEGIN_ALLOW_THREADS
        each->callback(error, each->argument);
        Py_END_ALLOW_THREADS
    }
    Py_RETURN_NONE;
}

static PyObject *py_empty_trash(PyObject *module, PyObject *unused) { return PyLong_FromSize_t(empty_trash()); }

static PyMethodDef methods[] = {
    {"start", py_start, METH_VARARGS},
    {"prepare", py_prepare, METH_O},
    {"earliest_watched", py_earliest_watched, METH_O},
    {"notify", py_notify, METH_VARARGS},
    {"empty_trash", py_empty_trash, METH_NOARGS},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};

PyMODINIT_FUNC PyInit_native(void) {
    mutex = PyThread_allocate_lock();
    if (!(shared_name = PyUnicode_InternFromString("shared"))) return NULL;
    PyObject *module = mutex ? PyModule_Create(&definition) : PyErr_NoMemory();
    if (module && PyModule_AddIntConstant(module, "REVISION", REVISION)) Py_CLEAR(module);
    return module;
}
