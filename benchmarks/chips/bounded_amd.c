// Preloaded before Mesa's shim for AMD, this cuts its answers to the size that was asked for, as the kernel
// would. Otherwise a newer shim, which knows more chips, overruns the structs of an older driver.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include <amdgpu_drm.h>

int ioctl(int descriptor, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *data = va_arg(arguments, void *);
    va_end(arguments);
    int (*shim)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    struct drm_amdgpu_info *asked = data;
    char room[4096] = {0};
    if (request != DRM_IOCTL_AMDGPU_INFO || asked->return_size > sizeof room) return shim(descriptor, request, data);
    struct drm_amdgpu_info roomy = *asked;
    roomy.return_pointer = (uintptr_t)room;
    int result = shim(descriptor, request, &roomy);
    memcpy((void *)(uintptr_t)asked->return_pointer, room, asked->return_size);
    return result;
}
