// Circular functions of float64, and their inverses. The polynomials are Taylor's.

#define NP_HALF_PI64 dvec2(1.5707963267948966lf, 6.123233995736766e-17lf)

// The binary digits of 2 / pi, four words at a time, with the point after word 1. This is no array, because
// lavapipe copies one to memory for each use.
uvec4 np_words_of_two_over_pi(uint four) {
    uvec4 words = uvec4(0u);
    words = mix(words, uvec4(0u, 0u, 0xa2f9836eu, 0x4e441529u), bvec4(four == 0u));
    words = mix(words, uvec4(0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u), bvec4(four == 1u));
    words = mix(words, uvec4(0xfe5163abu, 0xdebbc561u, 0xb7246e3au, 0x424dd2e0u), bvec4(four == 2u));
    words = mix(words, uvec4(0x06492eeau, 0x09d1921cu, 0xfe1deb1cu, 0xb129a73eu), bvec4(four == 3u));
    words = mix(words, uvec4(0xe88235f5u, 0x2ebb4484u, 0xe99c7026u, 0xb45f7e41u), bvec4(four == 4u));
    words = mix(words, uvec4(0x3991d639u, 0x835339f4u, 0x9c845f8bu, 0xbdf9283bu), bvec4(four == 5u));
    words = mix(words, uvec4(0x1ff897ffu, 0xde05980fu, 0xef2f118bu, 0x5a0a6d1fu), bvec4(four == 6u));
    words = mix(words, uvec4(0x6d367ecfu, 0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du), bvec4(four == 7u));
    words = mix(words, uvec4(0x7527bac7u, 0xebe5f17bu, 0x3d0739f7u, 0x8a5292eau), bvec4(four == 8u));
    words = mix(words, uvec4(0x6bfb5fb1u, 0x1f8d5d08u, 0x56033046u, 0xfc7b6babu), bvec4(four == 9u));
    return words;
}

// Payne and Hanek's reduction, for a >= 2^20. Earlier digits of 2 / pi than the 192 used add only whole turns.
dvec2 np_reduce_huge_angle(double a, out uint quadrant) {
    int exponent;
    uvec2 significand = np_significand(a, exponent);
    uint first = uint(exponent - 1013), shift = first & 31u;
    // The seven words from number `first >> 5` on are moved to the start of `front` and `back`.
    uvec4 front = np_words_of_two_over_pi(first >> 7), back = np_words_of_two_over_pi((first >> 7) + 1u);
    uvec2 beyond = np_words_of_two_over_pi((first >> 7) + 2u).xy;
    front = mix(front, uvec4(front.zw, back.xy), bvec4((first & 64u) != 0u));
    back = mix(back, uvec4(back.zw, beyond), bvec4((first & 64u) != 0u));
    front = mix(front, uvec4(front.yzw, back.x), bvec4((first & 32u) != 0u));
    back = mix(back, back.yzww, bvec4((first & 32u) != 0u));
    // The product's words come from the lowest up. `turns` keeps the last four, and `owed` the carries.
    uvec4 turns = uvec4(0u);
    uvec2 owed = uvec2(0u);
    uint later = 0u;
    [[unroll]] for (int word = 6; word >= 0; word--) {
        uint earlier = word < 4 ? front[word & 3] : back[word & 3];
        uint digits = word == 6 ? 0u : earlier << shift | later >> 1 >> (31u - shift);
        later = earlier;
        uvec2 high, low;
        umulExtended(significand, uvec2(digits), high, low);
        uvec3 carries;
        turns = uvec4(uaddCarry(low.x, owed.x, carries.x), turns.xyz);
        owed.x = uaddCarry(uaddCarry(high.x + carries.x, low.y, carries.y), owed.y, carries.z);
        owed.y = high.y + carries.y + carries.z;
    }
    uint rounded = turns.x + 0x20000000u;
    quadrant = rounded >> 30;
    dvec2 sum = dvec2(double(int(rounded & 0x3fffffffu) - 0x20000000) * np_power_of_two(-30), 0.0lf);
    [[unroll]] for (int word = 1; word < 4; word++) {
        dvec2 next = np_extended_sum(sum.x, double(turns[word]) * np_power_of_two(-30 - 32 * word));
        sum = dvec2(next.x, np_total(dvec2(sum.y, next.y)));
    }
    return np_extended_product(sum, NP_HALF_PI64);
}

// Returns r in about [-pi / 4, pi / 4], where a = r + quadrant * pi / 2 up to whole turns, for a >= 0.
dvec2 np_reduce_angle(double a, out uint quadrant) {
    if (np_less_equal(1048576.0lf, a)) return np_reduce_huge_angle(a, quadrant);
    double n = roundEven(a * 0.6366197723675814lf);
    quadrant = np_to_uint(n);
    // The first three parts of pi / 2 have 33 bits, so their products are exact.
    precise double first = a - n * 1.5707963267341256lf;
    precise double second = -n * 6.077100506303966e-11lf, third = -n * 2.0222662487111665e-21lf;
    dvec2 nearer = np_extended_sum(first, second), nearest = np_extended_sum(nearer.x, third);
    precise double rest = (nearer.y + nearest.y) - n * 8.4784276603689e-32lf;
    return np_extended_sum(nearest.x, rest);
}

double np_sin_near_zero(dvec2 r) {
    double z = r.x * r.x;
    double p = fma(1.0lf / 355687428096000.0lf, z, -1.0lf / 1307674368000.0lf);
    p = fma(p, z, 1.0lf / 6227020800.0lf);
    p = fma(p, z, -1.0lf / 39916800.0lf);
    p = fma(p, z, 1.0lf / 362880.0lf);
    p = fma(p, z, -1.0lf / 5040.0lf);
    p = fma(p, z, 1.0lf / 120.0lf);
    p = fma(p, z, -1.0lf / 6.0lf);
    precise double result = r.x + (p * z * r.x + r.y * (1.0lf - 0.5lf * z));
    return result;
}

double np_cos_near_zero(dvec2 r) {
    double z = r.x * r.x;
    double p = fma(-1.0lf / 6402373705728000.0lf, z, 1.0lf / 20922789888000.0lf);
    p = fma(p, z, -1.0lf / 87178291200.0lf);
    p = fma(p, z, 1.0lf / 479001600.0lf);
    p = fma(p, z, -1.0lf / 3628800.0lf);
    p = fma(p, z, 1.0lf / 40320.0lf);
    p = fma(p, z, -1.0lf / 720.0lf);
    p = fma(p, z, 1.0lf / 24.0lf);
    precise double result = 1.0lf - (0.5lf * z - (p * z * z - r.x * r.y));
    return result;
}

// sin(r + quadrant * pi / 2).
double np_sin_in_quadrant(dvec2 r, uint quadrant) {
    double value = (quadrant & 1u) == 0u ? np_sin_near_zero(r) : np_cos_near_zero(r);
    return (quadrant & 2u) == 0u ? value : np_negative(value);
}

double np_sin(double x) {
    uint quadrant;
    dvec2 r = np_reduce_angle(np_absolute(x), quadrant);
    return np_isfinite(x) ? np_flip_sign(np_sin_in_quadrant(r, quadrant), x) : NP_NAN64;
}

double np_cos(double x) {
    uint quadrant;
    dvec2 r = np_reduce_angle(np_absolute(x), quadrant);
    return np_isfinite(x) ? np_sin_in_quadrant(r, quadrant + 1u) : NP_NAN64;
}

double np_tan(double x) {
    uint quadrant;
    dvec2 r = np_reduce_angle(np_absolute(x), quadrant);
    dvec2 sides = dvec2(np_sin_near_zero(r), np_cos_near_zero(r));
    if ((quadrant & 1u) != 0u) sides = dvec2(np_negative(sides.y), sides.x);
    return np_isfinite(x) ? np_flip_sign(np_divide(sides.x, sides.y), x) : NP_NAN64;
}

// arctan(t) for t in [0, 1], as arctan(c) + arctan((t - c) / (1 + t c)) for a multiple c of 1/4.
dvec2 np_arctan_of_fraction(double t) {
    double c = 0.25lf * floor(4.0lf * t + 0.25lf);
    precise double u = np_divide(t - c, 1.0lf + t * c), z = u * u;
    double p = fma(-1.0lf / 23.0lf, z, 1.0lf / 21.0lf);
    p = fma(p, z, -1.0lf / 19.0lf);
    p = fma(p, z, 1.0lf / 17.0lf);
    p = fma(p, z, -1.0lf / 15.0lf);
    p = fma(p, z, 1.0lf / 13.0lf);
    p = fma(p, z, -1.0lf / 11.0lf);
    p = fma(p, z, 1.0lf / 9.0lf);
    p = fma(p, z, -1.0lf / 7.0lf);
    p = fma(p, z, 1.0lf / 5.0lf);
    p = fma(p, z, -1.0lf / 3.0lf);
    dvec2 base = c < 0.25lf ? dvec2(0.0lf)
        : c < 0.5lf ? dvec2(0.24497866312686414lf, 1.0698755618734451e-17lf)
        : c < 0.75lf ? dvec2(0.4636476090008061lf, 2.2698777452961687e-17lf)
        : c < 1.0lf ? dvec2(0.6435011087932844lf, 1.5834785051444286e-17lf)
        : 0.5lf * NP_HALF_PI64;
    dvec2 sum = np_extended_sum(base.x, u);
    precise double rest = p * z * u + (sum.y + base.y);
    return dvec2(sum.x, rest);
}

double np_arctan2(double y, double x) {
    double rise = np_absolute(y), run = np_absolute(x);
    bool is_steep = np_less(run, rise);
    double t = np_divide(is_steep ? run : rise, is_steep ? rise : run);
    dvec2 angle = np_arctan_of_fraction(np_isnan(t) ? double(np_is_infinite(y)) : t);
    double right_angles = is_steep ? 1.0lf : (np_signbit(x) ? 2.0lf : 0.0lf);
    if (is_steep != np_signbit(x)) angle = -angle;
    dvec2 sum = np_extended_sum(right_angles * NP_HALF_PI64.x, angle.x);
    precise double result = sum.x + (angle.y + (sum.y + right_angles * NP_HALF_PI64.y));
    return np_are_ordered(x, y) ? np_flip_sign(result, y) : NP_NAN64;
}

double np_arctan(double x) { return np_arctan2(x, 1.0lf); }

// sqrt(1 - x^2).
double np_other_side(double x) {
    dvec2 square = np_extended_product(dvec2(x, 0.0lf), dvec2(x, 0.0lf));
    precise double rest = (1.0lf - square.x) - square.y;
    return np_less_equal(abs(x), 1.0lf) ? np_sqrt(rest) : NP_NAN64;
}

double np_arcsin(double x) { return np_arctan2(x, np_other_side(x)); }

double np_arccos(double x) { return np_arctan2(np_other_side(x), x); }
