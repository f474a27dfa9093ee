/* Each getter takes an object, `self`, and fills in the fields that follow it. */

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
