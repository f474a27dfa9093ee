/* Spans, the one lock, and allocation. */

#define TEXT(literal) ((Span){literal, sizeof literal - 1})
#define NOTHING ((Span){NULL, 0})

/* Guards every list that threads share. Nothing is waited for while it is held, least of all the interpreter. */
static PyThread_type_lock mutex;

static void lock(void) { PyThread_acquire_lock(mutex, WAIT_LOCK); }
static void unlock(void) { PyThread_release_lock(mutex); }

static void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) abort();
    return memory;
}

static void ignore(void *unused) {}
