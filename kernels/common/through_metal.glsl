// For a driver that translates to Metal. runtime/vulkan/spirv.py adds this to products, in an fma.
// No grid is 2^31 deep, so it is -0, but Metal's compiler cannot know that and make a plain product again.
#define THROUGH_METAL
float vktrace_minus_zero = uintBitsToFloat(~gl_WorkGroupID.z & 0x80000000u);
