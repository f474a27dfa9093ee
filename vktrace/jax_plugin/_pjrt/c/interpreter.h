/* Calling the methods of `server`, and turning their exceptions into errors. */

static PyObject *server;
static unsigned long main_thread;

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
