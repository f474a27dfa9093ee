// Signs, classes, comparisons and conversions of float64.
//
// This folder has what kernels/maths has for float32, under the same names. It must do without float
// controls and 64-bit integers, so classes are read from the two words of a number.

#define NP_INFINITY64 packDouble2x32(uvec2(0u, 0x7ff00000u))

#define NP_NAN64 packDouble2x32(uvec2(0u, 0x7ff80000u))

uint np_upper_word(double x) { return unpackDouble2x32(x).y; }

// The upper word without the sign. Its last bit is also set if any of the lower word's is.
uint np_class_bits(double x) { return np_upper_word(x) & 0x7fffffffu | min(unpackDouble2x32(x).x, 1u); }

bool np_isnan(double x) { return np_class_bits(x) > 0x7ff00000u; }

bool np_isfinite(double x) { return np_class_bits(x) < 0x7ff00000u; }

bool np_is_infinite(double x) { return np_class_bits(x) == 0x7ff00000u; }

bool np_is_zero(double x) { return np_class_bits(x) == 0u; }

// Finite, and not zero.
bool np_is_regular(double x) { return np_class_bits(x) - 1u < 0x7fefffffu; }

bool np_signbit(double x) { return np_upper_word(x) >= 0x80000000u; }

// x, negated if the sign bit of `source` is set.
double np_flip_sign(double x, double source) {
    return packDouble2x32(unpackDouble2x32(x) ^ uvec2(0u, np_upper_word(source) & 0x80000000u));
}

double np_absolute(double x) { return np_flip_sign(x, x); }

double np_negative(double x) { return np_flip_sign(x, -1.0lf); }

double np_sign(double x) { return np_isnan(x) ? x : (np_is_zero(x) ? 0.0lf : np_flip_sign(1.0lf, x)); }

// Drivers that emulate these lose the sign of a zero, and may lose NaN.
double np_whole_like(double whole, double x) { return np_isfinite(x) ? np_flip_sign(np_absolute(whole), x) : x; }

double np_floor(double x) { return np_whole_like(floor(x), x); }

double np_ceil(double x) { return np_whole_like(ceil(x), x); }

// lavapipe's roundEven is off beside the ties, and leaves large numbers as they are. Only a reduction of a small
// number to some range can bear that.
double np_round_even(double x) {
    precise double below = floor(abs(x)), rest = abs(x) - below;
    bool is_odd = floor(0.5lf * below) != 0.5lf * below;
    return np_whole_like(rest > 0.5lf || (rest == 0.5lf && is_odd) ? below + 1.0lf : below, x);
}

// For n from -1022 to 1023.
double np_power_of_two(int n) { return packDouble2x32(uvec2(0u, uint(n + 1023) << 20)); }

double np_add_product(double total, double x, double y) {
    precise double result = fma(x, y, total);
    return result;
}

bool np_are_ordered(double x, double y) { return max(np_class_bits(x), np_class_bits(y)) <= 0x7ff00000u; }

bool np_equal(double x, double y) { return np_are_ordered(x, y) && x == y; }

bool np_not_equal(double x, double y) { return !np_equal(x, y); }

bool np_less(double x, double y) { return np_are_ordered(x, y) && x < y; }

bool np_less_equal(double x, double y) { return np_are_ordered(x, y) && x <= y; }

double np_maximum(double x, double y) { return np_isnan(x) || np_less(y, x) ? x : y; }

double np_minimum(double x, double y) { return np_isnan(x) || np_less(x, y) ? x : y; }

// lavapipe 26 drops a conversion to float32 and back. Grids have two dimensions, so this hides it behind a zero.
float np_narrow(double x) { return uintBitsToFloat(floatBitsToUint(float(x)) | gl_WorkGroupID.z); }

// An inexact result gets an odd last bit, so that rounding it to 16 bits does not take it for a tie.
float np_narrow_to_odd(double x) {
    float nearest = np_narrow(x);
    precise double back = double(nearest);
    uint bits = floatBitsToUint(nearest) - uint(np_less(abs(x), abs(back)));
    return np_isfinite(back) && back != x ? uintBitsToFloat(bits | 1u) : nearest;
}

// These saturate, and turn NaN into 0.
int np_to_int(double x) { return np_isnan(x) ? 0 : int(clamp(x, -2147483648.0lf, 2147483647.0lf)); }

uint np_to_uint(double x) { return np_isnan(x) ? 0u : uint(clamp(x, 0.0lf, 4294967295.0lf)); }

int64_t np_to_int64(double x) {
    const double limit = 9223372036854775808.0lf;
    const int64_t most = 0x7fffffffffffffffl;
    int64_t inside = int64_t(np_less(abs(x), limit) ? x : 0.0lf);
    return np_less_equal(limit, abs(x)) ? (np_signbit(x) ? ~most : most) : inside;
}

uint64_t np_to_uint64(double x) {
    const double limit = 18446744073709551616.0lf;
    uint64_t inside = uint64_t(np_less(0.0lf, x) && x < limit ? x : 0.0lf);
    return np_less_equal(limit, x) ? 0xfffffffffffffffful : inside;
}
