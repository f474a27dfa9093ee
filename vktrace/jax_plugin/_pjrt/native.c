/* The functions that jaxlib calls: PJRT's table.
 *
 * Getters, destroys and events are answered here, without the interpreter. jaxlib calls them while it holds
 * its own locks, while an exception unwinds and after Python has exited, and several times for each array.
 * Everything else goes to a method of `server`, in server.py. */

#include <Python.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "records.h"

#define TEXT(literal) ((Span){literal, sizeof literal - 1})
#define NOTHING ((Span){NULL, 0})

static PyObject *server, *shared_name;
static unsigned long main_thread;
/* Guards the lists below. Nothing is waited for while it is held, least of all the interpreter. */
static PyThread_type_lock mutex;

static void lock(void) { PyThread_acquire_lock(mutex, WAIT_LOCK); }
static void unlock(void) { PyThread_release_lock(mutex); }

static void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) abort();
    return memory;
}

static void ignore(void *unused) {}

/* ---- Errors */

typedef struct { const void *functions; int code; size_t size; char text[]; } Error;

static void read_message(Error *error, const char **text, size_t *size) {
    *text = error->text;
    *size = error->size;
}
static int read_code(Error *error) { return error->code; }
static void visit_payloads(Error *error, void *visitor, void *argument) {}

static const struct { size_t size, instance_size; void *extensions, *destroy, *message, *code, *payloads; }
    error_functions = {sizeof error_functions, sizeof(Error), NULL, free, read_message, read_code, visit_payloads};

static Error *new_error(int code, Span text) {
    Error *error = allocate(sizeof(Error) + text.count);
    *error = (Error){&error_functions, code, text.count};
    memcpy(error->text, text.items, text.count);
    return error;
}

static Error *succeed(void *arguments) { return NULL; }
static Error *unimplemented(void *arguments) {
    return new_error(UNIMPLEMENTED, TEXT("The vulkan platform does not offer this."));
}

/* ---- Calling Python */

/* Objects that were let go of without the interpreter. The next call into Python releases them. */
static struct Trash { PyObject **objects; size_t count, room; } trash;

static void discard(PyObject *object) {
    if (!object) return;
    lock();
    if (trash.count == trash.room) {
        trash.room = 2 * trash.room + 64;
        if (!(trash.objects = realloc(trash.objects, trash.room * sizeof(PyObject *)))) abort();
    }
    trash.objects[trash.count++] = object;
    unlock();
}

static size_t empty_trash(void) {
    lock();
    struct Trash taken = trash;
    trash = (struct Trash){0};
    unlock();
    for (size_t i = 0; i < taken.count; i++) Py_DECREF(taken.objects[i]);
    free(taken.objects);
    return taken.count;
}

static PyGILState_STATE enter_python(void) {
    PyGILState_STATE state = PyGILState_Ensure();
    empty_trash();
    return state;
}

static int raise_again(void *exception) {
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)exception), exception);
    Py_DECREF((PyObject *)exception);
    return -1;
}

/* Turns the current exception into an error, which JAX raises as JaxRuntimeError. Ctrl-C and sys.exit must
 * keep their types, so they are raised again as soon as Python code runs, and the error is CANCELLED. */
static Error *take_exception(void) {
    bool is_exit = !PyErr_ExceptionMatches(PyExc_Exception) && PyThread_get_thread_ident() == main_thread;
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback) PyException_SetTraceback(exception, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    if (is_exit && Py_AddPendingCall(raise_again, exception) == 0)
        return new_error(CANCELLED, TEXT("The call was interrupted."));

    PyObject *description = PyObject_CallMethod(server, "describe", "N", exception);
    int code;
    PyObject *text;
    if (description && PyArg_ParseTuple(description, "iS", &code, &text)) {
        Error *error = new_error(code, (Span){PyBytes_AsString(text), PyBytes_Size(text)});
        Py_DECREF(description);
        return error;
    }
    Py_XDECREF(description);
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return take_exception();
    PyErr_Clear();
    return new_error(INTERNAL, TEXT("vktrace raised an exception that could not be described."));
}

/* A call that makes arrays reports no error for Ctrl-C, or that error would reach the user first. Its arrays
 * have no storage, and nobody gets to see them. */
static Error *unless_interrupted(Error *error) {
    if (!error || error->code != CANCELLED) return error;
    free(error);
    return NULL;
}

/* The method gets the address of the arguments. What it returns goes to `kept`, if that is given. */
static Error *serve(const char *method, void *arguments, PyObject **kept) {
    PyGILState_STATE state = enter_python();
    PyObject *result = PyObject_CallMethod(server, method, "N", PyLong_FromVoidPtr(arguments));
    Error *error = result ? NULL : take_exception();
    if (kept) *kept = result;
    else Py_XDECREF(result);
    PyGILState_Release(state);
    return error;
}

#define SERVED(name) static Error *name(void *arguments) { return serve(#name, arguments, NULL); }

SERVED(plugin_attributes)
SERVED(create_client)
SERVED(look_up_device)
SERVED(default_assignment)
SERVED(memory_stats)
SERVED(buffer_size)
SERVED(program_cost)
SERVED(program_memory)

/* ---- Events. A null error means success. */

typedef void Callback(Error *error, void *argument);

/* Ready once the device has finished a submission, and then a download, if there is one. */
typedef struct Event { Device *device; uint64_t serial; PyObject *download; } Event;
typedef struct Watch { Event event; Callback *callback; void *argument; struct Watch *next; } Watch;

static Event already_done;
/* Handing over to the watching thread takes about as long, so work that is nearly done is waited for. */
static const double SPIN_SECONDS = 50e-6;

static Event *new_event(Buffer *buffer, PyObject *download) {
    Event *event = allocate(sizeof(Event));
    *event = (Event){buffer->memory->device, buffer->serial, download};
    return event;
}

static bool is_ready(Event *event) {
    if (event->download) return false;
    if (!event->serial) return true;
    Device *device = event->device;
    uint64_t counter;
    /* A lost device is for the watching thread to report. */
    return !device->read_counter(device->vulkan_device, device->semaphore, &counter) && counter >= event->serial;
}

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void watch(Event *event, Callback *callback, void *argument) {
    bool is_done = is_ready(event);
    if (!is_done && !event->download)
        for (double start = now(); !is_done && fabs(now() - start) < SPIN_SECONDS;) is_done = is_ready(event);
    if (is_done) {
        callback(NULL, argument);
        return;
    }
    Device *device = event->device;
    Watch *added = allocate(sizeof(Watch));
    lock();
    *added = (Watch){*event, callback, argument, device->watches};
    event->download = NULL;
    device->watches = added;
    if (device->is_asleep) PyThread_release_lock(device->alarm);
    device->is_asleep = false;
    unlock();
}

typedef struct { Header header; Event *event; Callback *callback; void *argument; } EventArguments;

static Error *when_ready(EventArguments *arguments) {
    watch(arguments->event, arguments->callback, arguments->argument);
    return NULL;
}

typedef struct { PyThread_type_lock alarm; Error *error; } Sleeper;

static void wake(Error *error, void *sleeper) {
    ((Sleeper *)sleeper)->error = error;
    PyThread_release_lock(((Sleeper *)sleeper)->alarm);
}

static Error *await_event(EventArguments *arguments) {
    if (is_ready(arguments->event)) return NULL;
    Sleeper sleeper = {PyThread_allocate_lock()};
    PyThread_acquire_lock(sleeper.alarm, WAIT_LOCK);
    watch(arguments->event, wake, &sleeper);
    /* The watching thread needs the interpreter, which this one may be holding. */
    PyGILState_STATE state = PyGILState_Ensure();
    Py_BEGIN_ALLOW_THREADS
    PyThread_acquire_lock(sleeper.alarm, WAIT_LOCK);
    Py_END_ALLOW_THREADS
    PyGILState_Release(state);
    PyThread_free_lock(sleeper.alarm);
    return sleeper.error;
}

static Error *destroy_event(EventArguments *arguments) {
    if (!arguments->event || arguments->event == &already_done) return NULL;
    discard(arguments->event->download);
    free(arguments->event);
    return NULL;
}

/* ---- Memories and layouts */

static Memory *memory_of(Device *device) { return *(Memory *const *)device->memories.items; }

static Error *find_row_major(Client *client, Span shape, Layout **layout) {
    if (shape.count >= client->row_major.count)
        return new_error(UNIMPLEMENTED, TEXT("The array has more axes than NumPy allows."));
    *layout = ((Layout *const *)client->row_major.items)[shape.count];
    return NULL;
}

static Error *default_layout(DefaultLayoutArguments *arguments) {
    return find_row_major(arguments->client, arguments->shape, &arguments->layout);
}

/* A transfer moves bytes as they lie. jaxlib changes a layout by running a program. */
static Error *require_layout(RequestedLayout *requested, Layout *layout) {
    Span order = layout->minor_to_major;
    bool is_same = !requested ? layout->is_row_major
                              : !requested->kind && !requested->tile_count &&
                                    requested->minor_to_major.count == order.count &&
                                    (!order.count || !memcmp(requested->minor_to_major.items, order.items,
                                                             order.count * sizeof(int64_t)));
    return is_same ? NULL : new_error(UNIMPLEMENTED, TEXT("A transfer cannot change an array's layout."));
}

/* ---- Buffers */

static Buffer *new_buffer(Memory *memory, Layout *layout, int type, Span shape) {
    Buffer *buffer = allocate(sizeof(Buffer) + shape.count * sizeof(int64_t));
    *buffer = (Buffer){memory, layout, type, {buffer + 1, shape.count}};
    if (shape.count) memcpy(buffer + 1, shape.items, shape.count * sizeof(int64_t));
    return buffer;
}

/* Gives new buffers their contents: the (serial, list of storages) that a call to Python has returned. If
 * that raised instead, the buffers are freed. */
static Error *fill(Buffer **buffers, size_t count, PyObject *result) {
    if (!result) {
        Error *error = unless_interrupted(take_exception());
        for (size_t i = 0; error && i < count; i++) free(buffers[i]);
        return error;
    }
    uint64_t serial = PyLong_AsUnsignedLongLong(PyTuple_GetItem(result, 0));
    for (size_t i = 0; i < count; i++) {
        buffers[i]->storage = Py_NewRef(PyList_GetItem(PyTuple_GetItem(result, 1), i));
        buffers[i]->serial = serial;
    }
    Py_DECREF(result);
    return NULL;
}

static void delete(Buffer *buffer) {
    lock();
    PyObject *storage = buffer->storage;
    buffer->storage = NULL;
    buffer->is_deleted = true;
    unlock();
    discard(storage);
}

/* A new reference, or null with an exception. Only the interpreter's holder empties the trash, so a storage
 * that another thread is deleting is still there. */
static PyObject *storage_of(Buffer *buffer) {
    PyObject *storage = buffer->storage;
    return storage ? Py_NewRef(storage) : PyObject_CallMethod(server, "refuse_empty", "i", buffer->is_deleted);
}

/* After this, a donation copies the storage rather than overwrite it. */
static void share(PyObject *storage) { PyObject_SetAttr(storage, shared_name, Py_True); }

/* The last holder of shared bytes, such as the result of jnp.array, may overwrite them. Whatever else could
 * read the storage, such as a download or a program with constants, holds a reference to it. */
static void unshare_if_alone(PyObject *storage) {
    if (storage && Py_REFCNT(storage) == 1) PyObject_SetAttr(storage, shared_name, Py_False);
}

typedef struct { Header header; Buffer *buffer; Event *ready; } BufferArguments;

static Error *delete_buffer(BufferArguments *arguments) {
    delete(arguments->buffer);
    return NULL;
}

static Error *destroy_buffer(BufferArguments *arguments) {
    if (arguments->buffer) discard(arguments->buffer->storage);
    free(arguments->buffer);
    return NULL;
}

static Error *ready_event(BufferArguments *arguments) {
    if (arguments->buffer->is_deleted)
        return new_error(INVALID_ARGUMENT, TEXT("The array has been deleted or donated."));
    arguments->ready = new_event(arguments->buffer, NULL);
    return NULL;
}

static Error *upload(UploadArguments *arguments) {
    Memory *memory = arguments->memory ? arguments->memory : memory_of(arguments->device);
    Layout *layout;
    Error *error = find_row_major(arguments->client, arguments->shape, &layout);
    if (error || (error = require_layout(arguments->layout, layout))) return error;
    arguments->buffer = new_buffer(memory, layout, arguments->type, arguments->shape);
    arguments->done_with_data = &already_done;
    PyGILState_STATE state = enter_python();
    PyObject *result = PyObject_CallMethod(server, "upload", "N", PyLong_FromVoidPtr(arguments));
    error = fill(&arguments->buffer, 1, result);
    PyGILState_Release(state);
    return error;
}

static Error *copy_buffer(CopyArguments *arguments, Memory *destination) {
    Buffer *source = arguments->buffer;
    arguments->copy = new_buffer(destination, source->layout, source->type, source->shape);
    PyGILState_STATE state = enter_python();
    PyObject *storage = storage_of(source), *result = NULL;
    if (storage) result = PyObject_CallMethod(server, "copy", "NN", PyLong_FromVoidPtr(arguments), storage);
    Error *error = fill(&arguments->copy, 1, result);
    PyGILState_Release(state);
    return error;
}

static Error *copy_to_memory(CopyArguments *arguments) { return copy_buffer(arguments, arguments->destination); }
static Error *copy_to_device(CopyArguments *arguments) {
    return copy_buffer(arguments, memory_of(arguments->destination));
}

static Error *buffer_address(BufferNumberArguments *arguments) {
    PyGILState_STATE state = enter_python();
    PyObject *storage = storage_of(arguments->buffer);
    PyObject *address = storage ? PyObject_CallMethod(server, "address_of", "N", storage) : NULL;
    Error *error = address ? NULL : take_exception();
    if (address) arguments->answer = PyLong_AsSize_t(address);
    Py_XDECREF(address);
    PyGILState_Release(state);
    return error;
}

/* Whether the caller, who holds the interpreter, will let go of it to wait. A jitted call that moves an
 * argument to the CPU will not, and the watching thread could never finish its download. */
static bool waits_without_interpreter(void) {
    PyFrameObject *frame = PyEval_GetFrame();
    if (!frame) return false;
    PyObject *code = (PyObject *)PyFrame_GetCode(frame), *name = PyObject_GetAttrString(code, "co_qualname");
    PyObject *known = name ? PyObject_GetAttrString(server, "patient_readers") : NULL;
    bool is_known = known && PySet_Contains(known, name) == 1;
    PyErr_Clear();
    Py_XDECREF(known);
    Py_XDECREF(name);
    Py_DECREF(code);
    return is_known;
}

/* jaxlib keeps a download's outcome for good, so one that Ctrl-C stops is finished by the watching thread,
 * as is one whose buffer is not ready. */
static Error *download(DownloadArguments *arguments) {
    Buffer *buffer = arguments->buffer;
    arguments->done = &already_done;
    if (!arguments->destination) {
        BufferNumberArguments question = {.buffer = buffer};
        Error *error = buffer_size(&question);
        arguments->size = question.answer;
        return error;
    }
    Error *error = arguments->layout ? require_layout(arguments->layout, buffer->layout) : NULL;
    if (error) return error;
    PyGILState_STATE state = enter_python();
    PyObject *storage = storage_of(buffer), *job = NULL, *is_done = NULL;
    if (storage) job = Py_BuildValue("NNn", storage, PyLong_FromVoidPtr(arguments->destination), arguments->size);
    bool may_defer = job && (state == PyGILState_UNLOCKED || waits_without_interpreter());
    if (job && !may_defer) is_done = PyObject_CallMethod(server, "download", "O", job);
    else if (job)
        is_done = PyObject_CallMethod(
            server, "download_if_ready", "NKO", PyLong_FromVoidPtr(buffer->memory->device), buffer->serial, job);
    error = is_done ? NULL : take_exception();
    if (may_defer && !(error = unless_interrupted(error)) && is_done != Py_True) {
        share(storage);
        arguments->done = new_event(buffer, Py_NewRef(job));
    }
    Py_XDECREF(is_done);
    Py_XDECREF(job);
    PyGILState_Release(state);
    return error;
}

/* ---- Executables */

/* The method puts an executable in `made`, which is one of its arguments, and returns what runs that. */
static Error *make_executable(const char *method, void *arguments, Executable **made) {
    PyObject *run;
    Error *error = serve(method, arguments, &run);
    if (error) return error;
    (*made)->run = run;
    (*made)->holders = 1;
    return NULL;
}

static Error *compile(CompileArguments *arguments) {
    return make_executable("compile", arguments, &arguments->executable);
}
static Error *load(LoadArguments *arguments) { return make_executable("load", arguments, &arguments->executable); }

static void release(void *object) { discard(object); }

static Error *serialize(SerializeArguments *arguments) {
    PyObject *holder;
    Error *error = serve("serialize", arguments, &holder);
    arguments->holder = holder;
    arguments->release = release;
    return error;
}

typedef struct { Header header; Executable *executable, *same; } ExecutableArguments;

static Error *hold_executable(ExecutableArguments *arguments) {
    lock();
    arguments->executable->holders++;
    unlock();
    arguments->same = arguments->executable;
    return NULL;
}

static Error *destroy_executable(ExecutableArguments *arguments) {
    if (!arguments->executable) return NULL;
    lock();
    bool is_last = --arguments->executable->holders == 0;
    unlock();
    if (is_last) discard(arguments->executable->run);
    return NULL;
}

/* The inputs' storages, or null with an exception. It marks the inputs that are being donated. */
static PyObject *gather_inputs(ExecuteArguments *arguments) {
    Buffer **inputs = arguments->inputs[0];
    Span donated = arguments->executable->donated, spared = arguments->options->not_donatable;
    for (size_t i = 0; i < donated.count; i++) {
        size_t place = ((const size_t *)donated.items)[i];
        inputs[place]->donated_as = place + 1;
        unshare_if_alone(inputs[place]->storage);
    }
    for (size_t i = 0; i < spared.count; i++) {
        int64_t place = ((const int64_t *)spared.items)[i];
        if (inputs[place]->donated_as != (size_t)place + 1 || !inputs[place]->storage) continue;
        inputs[place]->donated_as = 0;
        share(inputs[place]->storage);
    }
    PyObject *storages = PyList_New(arguments->input_count);
    for (size_t i = 0; storages && i < arguments->input_count; i++) {
        size_t donated_as = inputs[i]->donated_as;
        PyObject *storage = donated_as && donated_as != i + 1
                                ? PyObject_CallMethod(server, "refuse_repeat", "nn", donated_as - 1, i)
                                : storage_of(inputs[i]);
        if (storage) PyList_SetItem(storages, i, storage);
        else Py_CLEAR(storages);
    }
    return storages;
}

static Error *execute(ExecuteArguments *arguments) {
    Executable *executable = arguments->executable;
    if (arguments->device_count != 1 || arguments->input_count != executable->input_count)
        return new_error(INVALID_ARGUMENT, TEXT("The program takes another number of arguments or devices."));
    for (size_t i = 0; i < executable->input_count; i++) {
        Layout *given = arguments->inputs[0][i]->layout, *taken = executable->inputs.layouts[i];
        /* Two row-major layouts can differ: a token has no axes or one, by who made it. */
        if (given != taken && !(given->is_row_major && taken->is_row_major))
            return new_error(INVALID_ARGUMENT, TEXT("The program takes an argument in another layout."));
    }
    Buffer **outputs = arguments->outputs[0];
    Placements places = executable->outputs;
    const int64_t *lengths = executable->output_lengths;
    for (size_t i = 0; i < executable->output_count; lengths += executable->output_ranks[i++]) {
        Span shape = {lengths, executable->output_ranks[i]};
        outputs[i] = new_buffer(places.memories[i], places.layouts[i], executable->output_types[i], shape);
    }
    /* jaxlib uses this to wait for callbacks, and those have all run by the time that `run` returns. */
    if (arguments->done) arguments->done[0] = &already_done;

    PyGILState_STATE state = enter_python();
    PyObject *storages = gather_inputs(arguments);
    PyObject *result = storages ? PyObject_CallFunctionObjArgs(executable->run, storages, NULL) : NULL;
    Error *error = fill(outputs, executable->output_count, result);
    /* Memory runs out before any work starts. After any other failure, donations may be half overwritten. */
    bool has_started = storages && !(error && error->code == RESOURCE_EXHAUSTED);
    for (size_t i = 0; i < executable->donated.count; i++) {
        Buffer *input = arguments->inputs[0][((const size_t *)executable->donated.items)[i]];
        if (input->donated_as && has_started) delete(input);
        input->donated_as = 0;
    }
    Py_XDECREF(storages);
    PyGILState_Release(state);
    return error;
}

/* ---- Getters. Each takes an object, `self`, and fills in the fields that follow it. */

#define GETTER(name, Owner, Answer, ...)                                         \
    typedef struct { Header header; Owner *self; Answer answer; } name##_arguments; \
    static Error *name(name##_arguments *arguments) {                            \
        Owner *self = arguments->self;                                           \
        (void)self;                                                              \
        arguments->answer = __VA_ARGS__;                                         \
        return NULL;                                                             \
    }

typedef struct { Span contents; void *handle; void (*release)(void *handle); } Loan;
typedef struct { size_t count; const void *items, *sizes; } Lists;
typedef struct { size_t count; Layout **items; } Layouts;

static const int first_replica_and_partition[2];

GETTER(error_message, Error, Span, (Span){self->text, self->size})
GETTER(error_code, Error, int, self->code)
GETTER(event_is_ready, Event, bool, is_ready(self))
GETTER(zero, void, int, 0)
GETTER(one, void, size_t, 1)
GETTER(no_bytes, void, int64_t, 0)
GETTER(no, void, bool, false)
GETTER(yes, void, bool, true)
GETTER(empty_list, void, Span, NOTHING)
GETTER(no_attributes, void, Loan, (Loan){NOTHING, NULL, ignore})
GETTER(platform_name, Client, Span, TEXT("vulkan"))
GETTER(platform_version, Client, Span, self->version)
GETTER(client_devices, Client, Span, self->devices)
GETTER(client_memories, Client, Span, self->memories)
GETTER(device_itself, Device, Device *, self)
GETTER(device_id, Device, int, self->id)
GETTER(device_name, Device, Span, self->name)
GETTER(device_label, Device, Span, self->label)
GETTER(device_text, Device, Span, self->text)
GETTER(device_memories, Device, Span, self->memories)
GETTER(own_memory, Device, Memory *, memory_of(self))
GETTER(memory_id, Memory, int, self->id)
GETTER(memory_kind, Memory, Span, self->kind)
GETTER(memory_kind_id, Memory, int, self->kind_id)
GETTER(memory_label, Memory, Span, self->label)
GETTER(memory_devices, Memory, Span, (Span){&self->device->alone, 1})
GETTER(layout_text, Layout, Loan, (Loan){self->text, NULL, ignore})
GETTER(buffer_type, Buffer, int, self->type)
GETTER(buffer_shape, Buffer, Span, self->shape)
GETTER(buffer_device, Buffer, Device *, self->memory->device)
GETTER(buffer_memory, Buffer, Memory *, self->memory)
GETTER(buffer_layout, Buffer, Layout *, self->layout)
GETTER(buffer_is_deleted, Buffer, bool, self->is_deleted)
GETTER(executable_name, Executable, Span, self->name)
GETTER(fingerprint, Executable, Span, self->fingerprint)
GETTER(executable_devices, Executable, Span, (Span){&self->device->alone, 1})
GETTER(logical_ids, Executable, Span, (Span){first_replica_and_partition, 1})
GETTER(assignment, Executable, Loan, (Loan){self->device->assignment, NULL, ignore})
GETTER(output_count, Executable, size_t, self->output_count)
GETTER(output_types, Executable, Span, (Span){self->output_types, self->output_count})
GETTER(output_shapes, Executable, Lists, (Lists){self->output_count, self->output_lengths, self->output_ranks})
GETTER(input_kinds, Executable, Lists, (Lists){self->input_count, self->inputs.kinds, self->inputs.kind_sizes})
GETTER(output_kinds, Executable, Lists, (Lists){self->output_count, self->outputs.kinds, self->outputs.kind_sizes})
GETTER(input_layouts, Executable, Layouts, (Layouts){self->input_count, self->inputs.layouts})
GETTER(output_layouts, Executable, Layouts, (Layouts){self->output_count, self->outputs.layouts})

static void destroy_error(error_code_arguments *arguments) { free(arguments->self); }

/* jaxlib hangs its own objects on a memory, which lives as long as the process. */
typedef struct Note { const void *key; void *value; struct Note *next; } Note;

static void *read_note(Memory *memory, const void *key) {
    lock();
    Note *note = memory->notes;
    while (note && note->key != key) note = note->next;
    unlock();
    return note ? note->value : NULL;
}

static void write_note(Memory *memory, const void *key, void *value, void (*destroy)(void *)) {
    Note *note = allocate(sizeof(Note));
    lock();
    *note = (Note){key, value, memory->notes};
    memory->notes = note;
    unlock();
}

static const struct { Header header; size_t instance_size; void *read_note, *write_note; } memory_functions = {
    {sizeof memory_functions}, sizeof(Memory), read_note, write_note};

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
#include "table.h"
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
