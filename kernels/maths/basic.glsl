// Signs, classes, comparisons and extremes of floats.
//
// Signs and classes are read from the bits, which no driver may assume away.

#define NP_INFINITY uintBitsToFloat(0x7f800000u)

#define NP_NAN uintBitsToFloat(0x7fc00000u)

uint np_magnitude_bits(float x) { return floatBitsToUint(x) & 0x7fffffffu; }

bool np_isnan(float x) { return np_magnitude_bits(x) > 0x7f800000u; }

bool np_isfinite(float x) { return np_magnitude_bits(x) < 0x7f800000u; }

bool np_signbit(float x) { return floatBitsToInt(x) < 0; }

float np_absolute(float x) { return uintBitsToFloat(np_magnitude_bits(x)); }

float np_negative(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ 0x80000000u); }

// x, negated if the sign bit of `source` is set.
float np_flip_sign(float x, float source) {
    return uintBitsToFloat(floatBitsToUint(x) ^ (floatBitsToUint(source) & 0x80000000u));
}

float np_sign(float x) {
    float unit = np_flip_sign(1.0, x);
    return np_isnan(x) ? x : (x == 0.0 ? 0.0 : unit);
}

// In the order of the numbers, with both zeros alike and NaN above all.
uint np_rank(float x) {
    uint magnitude = np_magnitude_bits(x);
    return np_isnan(x) ? 0xffffffffu : (np_signbit(x) ? 0x80000000u - magnitude : 0x80000000u + magnitude);
}

float np_add_product(float total, float x, float y) {
    precise float result = fma(x, y, total);
    return result;
}

bool np_equal(float x, float y) { return x == y; }

bool np_not_equal(float x, float y) { return x != y; }

bool np_less(float x, float y) { return x < y; }

bool np_less_equal(float x, float y) { return x <= y; }

// The built-in max and min may drop a NaN. Here a NaN in y fails the comparison, and so wins too.
float np_maximum(float x, float y) {
    bool is_nan = np_isnan(x);
    return x > y || is_nan ? x : y;
}

float np_minimum(float x, float y) {
    bool is_nan = np_isnan(x);
    return x < y || is_nan ? x : y;
}
