// The same for float64. glslang keeps one width for each mode, so runtime/vulkan/spirv.py adds this one.
#define PRESERVE_NAN_IN_FLOAT64
