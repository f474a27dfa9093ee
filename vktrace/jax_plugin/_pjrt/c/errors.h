/* PJRT's errors. A null error means success. */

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
