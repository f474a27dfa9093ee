/* The structs that native.c and the Python modules beside it share. cffi reads this file too, so it has no
 * preprocessor lines. */

/* Raise this with each change to a struct, so that an extension which was built before it is refused. */
enum Records { REVISION = 3 };

/* A pointer and a count. Text has no terminator. */
typedef struct { const void *items; size_t count; } Span;

/* ---- What PJRT's handles point to. jaxlib sees none of their fields but a leading `functions`. */

/* Where an array lies: on its device, or on that device's host. */
typedef struct {
    const void *functions;
    struct Device *device;
    int id, kind_id;
    /* As in "pinned_host" and "vulkan:0 pinned_host". */
    Span kind, label;
    /* This is native.c's. */
    struct Note *notes;
} Memory;

/* The order of an array's axes in memory. There is one record for each order. */
typedef struct {
    /* As in "{1,0}". Both list the axis that varies fastest first. */
    Span text, minor_to_major;
    bool is_row_major;
} Layout;

/* A device is also its own description, so both handles are the same pointer. */
typedef struct Device {
    int id;
    /* As in "NVIDIA H100", "vulkan:0" and "VulkanDevice(id=0)". */
    Span name, label, text;
    /* The lists that hold this device alone: as a pointer to it, and as a DeviceAssignmentProto. */
    struct Device *alone;
    Span assignment;
    /* Pointers to its memories, with its own first. */
    Span memories;
    /* vkGetSemaphoreCounterValue and its arguments, once the device is open. */
    int (*read_counter)(void *device, uint64_t semaphore, uint64_t *counter);
    void *vulkan_device;
    uint64_t semaphore;
    /* The rest is native.c's. */
    struct Watch *watches;
    void *alarm;
    bool is_asleep;
} Device;

/* `row_major` points to the layouts that arrays have unless they ask for another, by their number of axes. */
typedef struct { Span devices, memories, version, row_major; } Client;

typedef struct {
    Memory *memory;
    Layout *layout;
    int type;
    Span shape;
    /* The submission that writes it. */
    uint64_t serial;
    /* The Python object with its bytes. There is none once it is deleted, or if Ctrl-C stopped its call. */
    void *storage;
    bool is_deleted;
    /* While a call is taking it as a donation: one more than its place among the arguments. */
    size_t donated_as;
} Buffer;

/* Where an executable's inputs lie, or its outputs. Each list has an item for each of them. */
typedef struct { Layout **layouts; Memory **memories; char **kinds; size_t *kind_sizes; } Placements;

typedef struct {
    Device *device;
    Span name;
    Span fingerprint;
    size_t input_count, output_count;
    Span donated;
    int *output_types;
    size_t *output_ranks;
    /* The outputs' shapes, end to end. */
    int64_t *output_lengths;
    Placements inputs, outputs;
    /* The Python function that runs it, and that keeps this struct alive. */
    void *run;
    int holders;
} Executable;

/* ---- PJRT's arguments, laid out as version 0.114 has them, up to the last field that we use. */

typedef struct { size_t size; void *extensions; } Header;

enum Status { CANCELLED = 1, INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8, UNIMPLEMENTED = 12, INTERNAL = 13 };

typedef struct {
    Header header;
    Span name;
    int kind;
    union { const int64_t *integers; float number; };
    size_t count;
} NamedValue;

typedef struct { Header header; Span attributes; } PluginAttributesArguments;

typedef struct {
    Header header;
    Span options;
    void *get_value, *get_value_argument, *put_value, *put_value_argument;
    Client *client;
} CreateClientArguments;

typedef struct { Header header; Client *client; int id; Device *device; } LookUpDeviceArguments;

typedef struct {
    Header header;
    Client *client;
    int replicas, partitions;
    size_t count;
    int *ids;
} DefaultAssignmentArguments;

typedef struct { int64_t value; bool is_set; } Statistic;

typedef struct {
    Header header;
    Device *device;
    int64_t bytes_in_use;
    Statistic peak_bytes_in_use, allocations, largest_allocation, bytes_limit, bytes_reserved;
    Statistic peak_bytes_reserved, reservable_limit, largest_free_block, pool_bytes, peak_pool_bytes;
} MemoryStatsArguments;

/* PJRT may describe a layout by strides instead, in which case `kind` is not 0. */
typedef struct {
    Header header, tiled_header;
    Span minor_to_major;
    void *tile_lengths, *tile_ranks;
    size_t tile_count;
    int kind;
} RequestedLayout;

typedef struct { Header header; Client *client; int type; Span shape; Layout *layout; } DefaultLayoutArguments;

typedef struct {
    Header header;
    Client *client;
    void *data;
    int type;
    Span shape;
    Span byte_strides;
    int lifetime;
    Device *device;
    Memory *memory;
    RequestedLayout *layout;
    struct Event *done_with_data;
    Buffer *buffer;
} UploadArguments;

typedef struct {
    Header header;
    Buffer *buffer;
    RequestedLayout *layout;
    void *destination;
    size_t size;
    struct Event *done;
} DownloadArguments;

/* The destination is a `Device` for one of PJRT's functions, and a `Memory` for another. */
typedef struct { Header header; Buffer *buffer; void *destination; Buffer *copy; } CopyArguments;

/* For a buffer's size and for its address. */
typedef struct { Header header; Buffer *buffer; size_t answer; } BufferNumberArguments;

typedef struct { Header header; Span code; Span format; } Module;

typedef struct {
    Header header;
    Client *client;
    Module *module;
    Span options;
    Executable *executable;
} CompileArguments;

typedef struct {
    Header header;
    Client *client;
    Span serialized;
    Executable *executable;
    Span options;
} LoadArguments;

typedef struct {
    Header header;
    Executable *executable;
    Span serialized;
    void *holder;
    void (*release)(void *holder);
} SerializeArguments;

typedef struct {
    Header header;
    void *sends, *receives;
    size_t send_count, receive_count;
    int launch_id;
    Span not_donatable;
} ExecuteOptions;

typedef struct {
    Header header;
    Executable *executable;
    ExecuteOptions *options;
    /* A list for each device, of which there is one. */
    Buffer ***inputs;
    size_t device_count, input_count;
    Buffer ***outputs;
    struct Event **done;
} ExecuteArguments;

typedef struct { Header header; Executable *executable; size_t count; NamedValue *costs; } CostArguments;

typedef struct {
    Header header;
    Executable *executable;
    int64_t code_bytes, argument_bytes, output_bytes, alias_bytes, scratch_bytes;
    int64_t host_code_bytes, host_argument_bytes, host_output_bytes, host_alias_bytes, host_scratch_bytes;
    int64_t peak_bytes;
} ProgramMemoryArguments;
