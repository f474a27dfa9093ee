/* Events, by which jaxlib waits for the device. */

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
