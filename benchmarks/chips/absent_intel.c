// Preloaded, this answers for the kernel's i915 driver, so that Mesa opens an Intel GPU and compiles for it.
// Debian has such shims for the other vendors. No work is ever run.
//
// ABSENT_INTEL is the chip's PCI device id and the execution units in each of its cores, as in "9a49 16".
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <xf86drm.h>

#include <i915_drm.h>

enum { PAGE_BITS = 12, CORES = 4, ANSWER_BYTES = 512 };

static unsigned chip, units;
// The device's node is a sparse file, so that mapping a buffer simply maps some of that.
static char node[64];

__attribute__((constructor)) static void make_node(void) {
    const char *setting = getenv("ABSENT_INTEL");
    int memory = memfd_create("absent-intel", MFD_CLOEXEC);
    if (!setting || sscanf(setting, "%x %u", &chip, &units) != 2 || ftruncate(memory, 1LL << (32 + PAGE_BITS))) {
        fputs("ABSENT_INTEL must be a device id and a count of execution units.\n", stderr);
        _exit(2);
    }
    snprintf(node, sizeof node, "/proc/self/fd/%d", memory);
}

// --- libdrm's list of devices

static drmDevicePtr only_device(void) {
    static char *nodes[DRM_NODE_MAX];
    static drmPciBusInfo slot;
    static drmPciDeviceInfo ids;
    static drmDevice device;
    nodes[DRM_NODE_PRIMARY] = nodes[DRM_NODE_RENDER] = node;
    // The first revisions were prototypes, for which Mesa adds workarounds.
    ids = (drmPciDeviceInfo){.vendor_id = 0x8086, .device_id = chip, .revision_id = 8};
    device = (drmDevice){
        .nodes = nodes,
        .available_nodes = 1 << DRM_NODE_RENDER,
        .bustype = DRM_BUS_PCI,
        .businfo.pci = &slot,
        .deviceinfo.pci = &ids,
    };
    return &device;
}

int drmGetDevices2(uint32_t flags, drmDevicePtr devices[], int most) {
    if (devices && most > 0) devices[0] = only_device();
    return 1;
}

int drmGetDevice2(int descriptor, uint32_t flags, drmDevicePtr *device) {
    *device = only_device();
    return 0;
}

drmVersionPtr drmGetVersion(int descriptor) {
    static drmVersion version = {.version_major = 1, .version_minor = 6, .name_len = 4, .name = "i915"};
    return &version;
}

// None of those was allocated.
void drmFreeDevices(drmDevicePtr devices[], int count) {}
void drmFreeDevice(drmDevicePtr *device) {}
void drmFreeVersion(drmVersionPtr version) {}

// --- Queries. Each is asked once for its size, and again for its answer.

static void list_engines(void *answer) {
    struct drm_i915_query_engine_info *list = answer;
    list->num_engines = 1;
    list->engines[0].engine.engine_class = I915_ENGINE_CLASS_RENDER;
}

static void list_memory(void *answer) {
    struct drm_i915_query_memory_regions *list = answer;
    list->num_regions = 2;
    list->regions[0].region.memory_class = I915_MEMORY_CLASS_SYSTEM;
    list->regions[1].region.memory_class = I915_MEMORY_CLASS_DEVICE;
    for (unsigned i = 0; i < list->num_regions; i++)
        list->regions[i].probed_size = list->regions[i].unallocated_size = 16ULL << 30;
}

// Three masks follow each other: of slices, of the one slice's cores, and of each core's units.
static void list_units(void *answer) {
    struct drm_i915_query_topology_info *masks = answer;
    masks->max_slices = 1;
    masks->max_subslices = CORES;
    masks->max_eus_per_subslice = units;
    masks->subslice_offset = masks->subslice_stride = 1;
    masks->eu_offset = 2;
    masks->eu_stride = units / 8;
    masks->data[0] = 1;
    masks->data[masks->subslice_offset] = (1 << CORES) - 1;
    memset(masks->data + masks->eu_offset, 0xFF, CORES * masks->eu_stride);
}

static void answer_queries(struct drm_i915_query *queries) {
    static void (*const lists[])(void *) = {
        [DRM_I915_QUERY_ENGINE_INFO] = list_engines,
        [DRM_I915_QUERY_MEMORY_REGIONS] = list_memory,
        [DRM_I915_QUERY_TOPOLOGY_INFO] = list_units,
        [DRM_I915_QUERY_GEOMETRY_SUBSLICES] = list_units,
    };
    struct drm_i915_query_item *items = (void *)(uintptr_t)queries->items_ptr;
    for (struct drm_i915_query_item *item = items; item < items + queries->num_items; item++) {
        int is_known = item->query_id < sizeof lists / sizeof *lists && lists[item->query_id];
        if (is_known && item->length >= ANSWER_BYTES)
            lists[item->query_id](memset((void *)(uintptr_t)item->data_ptr, 0, ANSWER_BYTES));
        item->length = is_known ? ANSWER_BYTES : -EINVAL;
    }
}

// --- Requests. Any that is not named here succeeds, and does nothing.

static int parameter(int which) {
    switch (which) {
    case I915_PARAM_CS_TIMESTAMP_FREQUENCY: return 19200000;
    case I915_PARAM_MMAP_GTT_VERSION: return 4;
    default: return 1;
    }
}

// A buffer is known by the number of its first page in the node.
static void make_buffer(struct drm_i915_gem_create *buffer) {
    static atomic_uint pages_taken = 1;
    buffer->handle = atomic_fetch_add(&pages_taken, (buffer->size >> PAGE_BITS) + 1);
}

#define IS(name) (_IOC_NR(request) == _IOC_NR(DRM_IOCTL_##name))

static void answer(unsigned long request, void *data) {
    if (IS(I915_QUERY)) {
        answer_queries(data);
    } else if (IS(I915_GEM_CREATE) || IS(I915_GEM_CREATE_EXT)) {
        make_buffer(data);
    } else if (IS(I915_GEM_MMAP_OFFSET)) {
        struct drm_i915_gem_mmap_offset *place = data;
        place->offset = (__u64)place->handle << PAGE_BITS;
    } else if (IS(I915_GETPARAM)) {
        struct drm_i915_getparam *asked = data;
        *asked->value = parameter(asked->param);
    } else if (IS(I915_GEM_CONTEXT_GETPARAM)) {
        struct drm_i915_gem_context_param *asked = data;
        asked->value = (__u64)(asked->param == I915_CONTEXT_PARAM_GTT_SIZE) << 48;
    } else if (IS(GET_CAP)) {
        struct drm_get_cap *asked = data;
        asked->value = 1;
    } else if (IS(I915_GEM_CONTEXT_CREATE) || IS(SYNCOBJ_CREATE)) {
        __u32 *handle = data;
        *handle = 1;
    }
}

int ioctl(int descriptor, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *data = va_arg(arguments, void *);
    va_end(arguments);
    if (_IOC_TYPE(request) == DRM_IOCTL_BASE) {
        answer(request, data);
        return 0;
    }
    int (*real)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    return real(descriptor, request, data);
}
