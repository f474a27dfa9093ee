// Circular functions and their inverses.
//
// exponential.glsl says how the polynomials were fitted.

#define NP_HALF_PI vec2(1.570796371, -4.371139e-08)

// The binary digits of 2 / pi, with the point after word 0. This is no array, because lavapipe copies
// one to memory for each use, and then takes seconds to compile a dozen sines.
uint np_two_over_pi_word(uint word) {
    bool is_odd = (word & 1u) != 0u, is_second_pair = (word & 2u) != 0u;
    uint early = is_second_pair ? (is_odd ? 0xfc2757d1u : 0x4e441529u) : (is_odd ? 0xa2f9836eu : 0u);
    uint late = is_second_pair ? (is_odd ? 0xfe5163abu : 0x3c439041u) : (is_odd ? 0xdb629599u : 0xf534ddc0u);
    return word < 4u ? early : late;
}

// 32 of those digits, starting `first` digits in.
uint np_two_over_pi_digits(uint first) {
    uint word = first >> 5, skipped = first & 31u;
    return (np_two_over_pi_word(word) << skipped) | (np_two_over_pi_word(word + 1u) >> 1 >> (31u - skipped));
}

// Payne and Hanek's reduction, for a >= 128. Earlier digits of 2 / pi than the 96 used add only whole turns.
float np_reduce_huge_angle(float a, out uint quadrant) {
    uint bits = np_magnitude_bits(a);
    uint significand = (bits & 0x007fffffu) | 0x00800000u, first = max(bits >> 23, 120u) - 120u;
    // (upper, lower) becomes a * 2 / pi modulo 4, with 62 bits after the point.
    uint upper, lower, tail, unused, carry;
    umulExtended(significand, np_two_over_pi_digits(first + 64u), tail, unused);
    umulExtended(significand, np_two_over_pi_digits(first + 32u), upper, lower);
    lower = uaddCarry(lower, tail, carry);
    upper += significand * np_two_over_pi_digits(first) + carry;

    quadrant = (upper + 0x20000000u) >> 30;
    upper -= quadrant << 30;
    uint negation = uint(int(upper) >> 31);
    upper ^= negation;
    lower ^= negation;
    precise float rest = fma(float(lower), 1.0 / 4294967296.0, float(upper & 0xffu));
    vec2 angle = np_extended_product(np_extended_sum(float(upper & ~0xffu), rest), NP_HALF_PI);
    precise float r = (angle.x + angle.y) * (1.0 / 1073741824.0);
    return bits < 0x7f800000u ? (negation == 0u ? r : -r) : NP_NAN;
}

// Returns r in about [-pi / 4, pi / 4], where a = r + quadrant * pi / 2 up to whole turns, for a >= 0.
float np_reduce_angle(float a, out uint quadrant) {
    precise float rounded = fma(a, 0.6366197724, NP_ROUNDER);
    precise float n = rounded - NP_ROUNDER;
    quadrant = floatBitsToUint(rounded);
    // pi / 2 in four parts. The first three have 12 bits, like n, so their products are exact.
    precise float r = fma(n, -1.570800781, a);
    r = fma(n, 4.453584552e-06, r);
    r = fma(n, 8.706138033e-10, r);
    r = fma(n, -6.22337197e-14, r);
    if (a > 6400.0) r = np_reduce_huge_angle(a, quadrant);
    return r;
}

// sin(r + quadrant * pi / 2), for |r| up to about pi / 4.
float np_sin_in_quadrant(float r, uint quadrant) {
    float z = r * r;
    float s = fma(-0.00019507848, z, 0.008332106);
    s = fma(s, z, -0.16666654);
    float c = fma(2.4432093e-05, z, -0.0013887308);
    c = fma(c, z, 0.041666646);
    precise float sine = fma(s * z, r, r), cosine = fma(fma(c, z, -0.5), z, 1.0);
    return np_flip_sign((quadrant & 1u) == 0u ? sine : cosine, uintBitsToFloat(quadrant << 30));
}

float np_sin(float x) {
    uint quadrant;
    float r = np_reduce_angle(np_absolute(x), quadrant);
    return np_flip_sign(np_sin_in_quadrant(r, quadrant), x);
}

float np_cos(float x) {
    uint quadrant;
    float r = np_reduce_angle(np_absolute(x), quadrant);
    return np_sin_in_quadrant(r, quadrant + 1u);
}

float np_tan(float x) {
    uint quadrant;
    float r = np_reduce_angle(np_absolute(x), quadrant);
    return np_flip_sign(np_divide(np_sin_in_quadrant(r, quadrant), np_sin_in_quadrant(r, quadrant + 1u)), x);
}

// arcsin(a) for a in [0, 1/2]. For a in (1/2, 1] it gives arccos(a) / 2, which is arcsin(sqrt((1 - a) / 2)).
float np_folded_arcsin(float a) {
    precise float z = a > 0.5 ? 0.5 * (1.0 - a) : a * a;
    float root = np_sqrt(z);
    float s = a > 0.5 ? root : a;
    float p = fma(0.042158306, z, 0.024184778);
    p = fma(p, z, 0.04546915);
    p = fma(p, z, 0.074953094);
    p = fma(p, z, 0.16666752);
    precise float result = fma(p * z, s, s);
    return result;
}

// count * pi / 2 + angle, for a count of 0, 1 or 2.
float np_add_right_angles(float count, float angle) {
    precise float result = fma(count, NP_HALF_PI.x, fma(count, NP_HALF_PI.y, angle));
    return result;
}

float np_arcsin(float x) {
    float a = np_absolute(x), folded = np_folded_arcsin(a);
    float far = np_add_right_angles(1.0, -2.0 * folded);
    return np_flip_sign(a > 0.5 ? far : folded, x);
}

float np_arccos(float x) {
    float a = np_absolute(x), folded = np_flip_sign(np_folded_arcsin(a), x);
    return np_add_right_angles(a > 0.5 ? (x < 0.0 ? 2.0 : 0.0) : 1.0, a > 0.5 ? 2.0 * folded : -folded);
}

// arctan(t), for t in [0, 1].
float np_arctan_of_fraction(float t) {
    float z = t * t;
    float p = fma(0.0029203282, z, -0.01636643);
    p = fma(p, z, 0.04320933);
    p = fma(p, z, -0.07551989);
    p = fma(p, z, 0.10665892);
    p = fma(p, z, -0.14211024);
    p = fma(p, z, 0.19993769);
    p = fma(p, z, -0.33333153);
    precise float result = fma(p * z, t, t);
    return result;
}

float np_arctan(float x) {
    float a = np_absolute(x);
    float angle = np_arctan_of_fraction(a > 1.0 ? 1.0 / min(a, 1e30) : a);
    float steep = np_add_right_angles(1.0, -angle);
    return np_flip_sign(a > 1.0 ? steep : angle, x);
}

float np_arctan2(float y, float x) {
    // Magnitudes order as their bits do, with NaN last.
    uint rise = np_magnitude_bits(y), run = np_magnitude_bits(x);
    float least = uintBitsToFloat(min(rise, run)), most = uintBitsToFloat(max(rise, run));
    float ratio = np_divide(least, most);
    float angle = np_arctan_of_fraction(most == 0.0 ? 0.0 : (least == most ? 1.0 : ratio));
    bool is_steep = rise > run, is_left = np_signbit(x);
    float count = is_steep ? 1.0 : (is_left ? 2.0 : 0.0);
    return np_flip_sign(np_add_right_angles(count, is_steep == is_left ? angle : -angle), y);
}
