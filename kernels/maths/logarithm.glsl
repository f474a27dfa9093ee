// Logarithms, and the powers and inverse hyperbolic functions made from them.
//
// exponential.glsl says how the polynomials were fitted.

// Returns m in [sqrt(1/2), sqrt(2)), where |x| = m * 2^exponent, for finite x other than 0.
float np_split_exponent(float x, out float exponent) {
    uint bits = np_magnitude_bits(x);
    // A subnormal's bits count its multiples of 2^-149. Converting them works on devices that flush, too.
    bool is_subnormal = bits < 0x00800000u;
    int normal = is_subnormal ? floatBitsToInt(float(bits)) : int(bits);
    int power = (normal - 0x3f3504f3) >> 23;
    exponent = float(is_subnormal ? power - 149 : power);
    return intBitsToFloat(normal - (power << 23));
}

// log(m), for m in [sqrt(1/2), sqrt(2)].
float np_log_near_one(float m) {
    precise float f = m - 1.0;
    float p = fma(-0.07638549, f, 0.12764892);
    p = fma(p, f, -0.13160148);
    p = fma(p, f, 0.14201263);
    p = fma(p, f, -0.16623317);
    p = fma(p, f, 0.2000125);
    p = fma(p, f, -0.25000823);
    p = fma(p, f, 0.3333333);
    precise float result = fma(fma(p, f, -0.5), f * f, f);
    return result;
}

// `value` where x is positive and finite, and elsewhere what every logarithm gives.
float np_log_limits(float value, float x) {
    uint bits = floatBitsToUint(x);
    float limit = bits << 1 == 0u ? -NP_INFINITY : (bits == 0x7f800000u ? x : NP_NAN);
    return bits - 1u < 0x7f7fffffu ? value : limit;
}

float np_log(float x) {
    float exponent;
    float fraction = np_log_near_one(np_split_exponent(x, exponent));
    precise float result = fma(exponent, NP_LN_2.x, fma(exponent, NP_LN_2.y, fraction));
    return np_log_limits(result, x);
}

float np_log2(float x) {
    float exponent;
    float fraction = np_log_near_one(np_split_exponent(x, exponent));
    precise float result = fma(fraction, NP_LOG2_E, exponent);
    return np_log_limits(result, x);
}

// log|x| to about 30 bits, for finite x other than 0, from log(m) = 2 arctanh((m - 1) / (m + 1)).
vec2 np_log_extended(float x) {
    float exponent;
    precise float f = np_split_exponent(x, exponent) - 1.0;
    vec2 divisor = np_extended_sum(2.0, f);
    precise float reciprocal = 1.0 / divisor.x;
    precise float s = f * reciprocal;
    precise float s_lower = fma(-s, divisor.y, np_residual(f, s, divisor.x)) * reciprocal;
    float z = s * s;
    float p = fma(0.12139718, z, 0.14249389);
    p = fma(p, z, 0.20000486);
    p = fma(p, z, 0.3333333);
    precise float curve = fma(p * z, s, fma(s_lower, z, s_lower));
    vec2 leading = np_extended_sum(exponent * NP_LN_2.x, 2.0 * s);
    precise float trailing = fma(2.0, curve, fma(exponent, NP_LN_2.y, leading.y));
    return np_extended_sum(leading.x, trailing);
}

// Extended, so that powers of ten give whole numbers.
float np_log10(float x) {
    vec2 product = np_extended_product(np_log_extended(x), vec2(0.434294492, -1.010305e-08));
    precise float result = product.x + product.y;
    return np_log_limits(result, x);
}

// The logarithm of the rounded sum, plus its slope times what the rounding lost.
float np_log1p(float x) {
    vec2 sum = np_extended_sum(1.0, x);
    precise float correction = sum.x > 0.0 && sum.x < 1e7 ? sum.y / sum.x : 0.0;
    precise float result = np_log(sum.x) + correction;
    return abs(x) < 1e-8 ? x : result;
}

float np_cbrt(float x) {
    vec2 third = np_extended_product(np_log_extended(x), vec2(0.3333333433, -9.934108e-09));
    float root = np_flip_sign(np_exp_extended(third), x);
    return np_magnitude_bits(x) - 1u < 0x7f7fffffu ? root : x;
}

float np_power(float x, float y) {
    uint x_bits = np_magnitude_bits(x), y_bits = np_magnitude_bits(y);
    // Past 1e30 every base but 1 has overflowed or vanished, and the extended product must stay finite.
    float exponent = clamp(y, -1e30, 1e30);
    float magnitude = np_exp_extended(np_extended_product(np_log_extended(x), vec2(exponent, 0.0)));
    bool is_regular = x_bits - 1u < 0x7f7fffffu;
    float limit = (x_bits == 0u) == np_signbit(y) ? NP_INFINITY : 0.0;
    magnitude = is_regular ? magnitude : limit;

    bool is_whole = floor(exponent) == exponent;
    bool is_odd = is_whole && floor(0.5 * exponent) != 0.5 * exponent;
    float result = np_flip_sign(magnitude, is_odd ? x : 1.0);
    bool is_complex = np_signbit(x) && is_regular && !is_whole;
    result = is_complex || max(x_bits, y_bits) > 0x7f800000u ? NP_NAN : result;
    return x == 1.0 || y_bits == 0u ? 1.0 : result;
}

// In arcsinh and arccosh a huge argument's square would overflow, and there both equal log(2 x).
float np_arcsinh(float x) {
    float a = np_absolute(x);
    bool is_huge = a > 1e8;
    precise float excess = a + a * a / (1.0 + sqrt(fma(a, a, 1.0)));
    precise float result = np_log1p(is_huge ? a : excess) + (is_huge ? 0.6931471806 : 0.0);
    return np_flip_sign(result, x);
}

float np_arccosh(float x) {
    bool is_huge = x > 1e8;
    precise float t = x - 1.0;
    precise float excess = t + sqrt(fma(t, t, 2.0 * t));
    precise float result = np_log1p(is_huge ? x : excess) + (is_huge ? 0.6931471806 : 0.0);
    return x >= 1.0 ? result : NP_NAN;
}

float np_arctanh(float x) {
    float a = np_absolute(x);
    precise float twice = 2.0 * a, ratio = twice / (1.0 - a);
    // For a small argument, this form keeps the quotient's error out of the leading term.
    precise float excess = a < 0.5 ? fma(ratio, a, twice) : ratio;
    precise float result = 0.5 * np_log1p(excess);
    return np_flip_sign(a < 1.0 ? result : (a == 1.0 ? NP_INFINITY : NP_NAN), x);
}
