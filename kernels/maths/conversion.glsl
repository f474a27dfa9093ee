// Conversions between float32 and the 16-bit floats, and from floats to integers.

// Drivers may skip a conversion there and back. `gl_WorkGroupID.z` is a zero that they cannot foresee.
float np_round_f16(float x) {
#ifdef ROUNDS_FLOAT16
    return unpackHalf2x16(packFloat2x16(f16vec2(x, 0.0)) | gl_WorkGroupID.z).x;
#else
    float a = np_absolute(x);
    // A float32 2^13 times as large has float16's spacing. Below 2^-14 that spacing shrinks no further.
    float rounder = uintBitsToFloat(max(floatBitsToUint(x) & 0x7f800000u, 0x38800000u) + (13u << 23));
    precise float rounded = (a + rounder) - rounder;
    return np_flip_sign(a >= 65520.0 ? NP_INFINITY : rounded, x);
#endif
}

// packHalf2x16 may round either way, so values are rounded first and it only moves their bits.
uint np_pack_f16(vec2 pair) {
#ifdef ROUNDS_FLOAT16
    return packFloat2x16(f16vec2(pair));
#else
    return packHalf2x16(vec2(np_round_f16(pair.x), np_round_f16(pair.y)));
#endif
}

uint np_to_f16(float x) { return np_pack_f16(vec2(x, 0.0)); }

float np_from_f16(uint bits) { return unpackHalf2x16(bits).x; }

vec2 np_unpack_f16(uint bits) { return unpackHalf2x16(bits); }

// The upper half of the result is x as a bfloat16. A NaN is replaced, because the carry could destroy it.
uint np_carry_into_bf16(float x) {
    uint bits = floatBitsToUint(x);
    uint carried = bits + 0x7fffu + ((bits >> 16) & 1u);
    return np_isnan(x) ? 0x7fc00000u : carried;
}

float np_round_bf16(float x) { return uintBitsToFloat(np_carry_into_bf16(x) & 0xffff0000u); }

// Quicker, as ties go away from zero. Half a unit is added as a float, so infinity and NaN survive.
float np_nearly_round_bf16(float x) {
    float raised = fma(uintBitsToFloat(floatBitsToUint(x) & 0xff800000u), 1.0 / 256.0, x);
    return uintBitsToFloat(floatBitsToUint(raised) & 0xffff0000u);
}

uint np_to_bf16(float x) { return np_carry_into_bf16(x) >> 16; }

float np_from_bf16(uint bits) { return uintBitsToFloat(bits << 16); }

uint np_pack_bf16(vec2 pair) { return np_to_bf16(pair.x) | (np_carry_into_bf16(pair.y) & 0xffff0000u); }

vec2 np_unpack_bf16(uint bits) { return uintBitsToFloat(uvec2(bits << 16, bits & 0xffff0000u)); }

// GLSL leaves a conversion out of range undefined. These saturate, and turn NaN into 0.
int np_to_int(float x) {
    int inside = int(abs(x) < 2147483648.0 ? x : 0.0);
    return x >= 2147483648.0 ? 0x7fffffff : (x <= -2147483648.0 ? int(0x80000000u) : inside);
}

uint np_to_uint(float x) {
    uint inside = uint(x > 0.0 && x < 4294967296.0 ? x : 0.0);
    return x >= 4294967296.0 ? 0xffffffffu : inside;
}

int64_t np_to_int64(float x) {
    const float limit = 9223372036854775808.0;
    const int64_t most = 0x7fffffffffffffffl;
    int64_t inside = int64_t(abs(x) < limit ? x : 0.0);
    return x >= limit ? most : (x <= -limit ? ~most : inside);
}

uint64_t np_to_uint64(float x) {
    const float limit = 18446744073709551616.0;
    uint64_t inside = uint64_t(x > 0.0 && x < limit ? x : 0.0);
    return x >= limit ? 0xfffffffffffffffful : inside;
}

// lavapipe 22 compares `int64_t(x)` with a constant as if both were unsigned, so the halves are spelled out.
int64_t np_extend_sign(int x) { return packInt2x32(ivec2(x, x >> 31)); }
