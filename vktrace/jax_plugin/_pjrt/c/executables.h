/* Compiled programs: making, keeping and calling them. */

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
