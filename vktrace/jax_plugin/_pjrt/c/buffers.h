/* Arrays: making, copying, reading and deleting them. */

static PyObject *shared_name;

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
