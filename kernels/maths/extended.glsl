// Arithmetic past float32's precision. An extended number is a vec2 that stands for the sum of its parts.
//
// fma need not be fused, so products are made exact by splitting their factors into 12-bit halves.

float np_upper_half(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0xfffff000u); }

// x - a * b without the product's rounding, for x close to a * b.
float np_residual(float x, float a, float b) {
    float a_upper = np_upper_half(a), b_upper = np_upper_half(b);
    precise float a_lower = a - a_upper, b_lower = b - b_upper;
    precise float rest = fma(-a_upper, b_upper, x);
    rest = fma(-a_upper, b_lower, rest);
    rest = fma(-a_lower, b_upper, rest);
    rest = fma(-a_lower, b_lower, rest);
    return rest;
}

// Exact if `large` is zero or the larger in magnitude.
vec2 np_extended_sum(float large, float small) {
    precise float sum = large + small;
    precise float lost = small - (sum - large);
    return vec2(sum, lost);
}

vec2 np_extended_product(vec2 a, vec2 b) {
    precise float product = a.x * b.x;
    precise float lost = fma(a.x, b.y, a.y * b.x) - np_residual(product, a.x, b.x);
    return vec2(product, lost);
}
