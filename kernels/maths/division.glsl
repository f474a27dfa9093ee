// Quotients, remainders and square roots of floats.

// GPUs multiply by an approximate reciprocal, which makes 6 / 3 inexact and vanishes for a huge divisor.
float np_divide(float x, float y) {
    // Halving the divisor's exponent moves the dividend towards the quotient, so neither leaves the range.
    float scale = uintBitsToFloat((0x5f7fffffu - (np_magnitude_bits(y) >> 1)) & 0x7f800000u);
    precise float dividend = x * scale, divisor = y * scale;
    precise float reciprocal = 1.0 / divisor;
    precise float rough = dividend * reciprocal;
    precise float refined = fma(np_residual(dividend, rough, divisor), reciprocal, rough);
    // The residual is NaN if an infinity took part, and underflows for a tiny dividend or quotient.
    bool is_large = abs(dividend) > 1e-30;
    return abs(refined) > 1e-30 && is_large ? refined : rough;
}

float np_reciprocal(float x) { return np_divide(1.0, x); }

// For a literal divisor of moderate size, so that all that depends on it alone is folded.
float np_divide_by_constant(float x, float y) {
    precise float reciprocal = 1.0 / y;
    precise float rough = x * reciprocal;
    precise float refined = fma(np_residual(x, rough, y), reciprocal, rough);
    return abs(refined) > 1e-30 * max(abs(reciprocal), 1.0) ? refined : rough;
}

// a * b % m, for a, b < m < 2^24. The estimated quotient is off by less than 32, so the difference fits.
uint np_multiply_modulo(uint a, uint b, uint m) {
    uint quotient = uint(float(a) * float(b) / float(m));
    return (a * b - (quotient - 32u) * m) % m;
}

// Exact: the remainder of the integer significands, times two to the exponents' gap.
float np_fmod_of_significands(float x, float y) {
    uint x_bits = np_magnitude_bits(x), y_bits = np_magnitude_bits(y);
    uint x_exponent = max(x_bits >> 23, 1u), y_exponent = max(y_bits >> 23, 1u);
    uint dividend = x_bits - ((x_exponent - 1u) << 23);
    uint divisor = max(y_bits - ((y_exponent - 1u) << 23), 1u);
    uint gap = max(x_exponent, y_exponent) - y_exponent;
    uint rest = (dividend << (gap & 7u)) % divisor;
    if (gap >= 8u) {
        uint power = (1u << (gap >> 3)) % divisor;
        power = np_multiply_modulo(power, power, divisor);
        power = np_multiply_modulo(power, power, divisor);
        power = np_multiply_modulo(power, power, divisor);
        rest = np_multiply_modulo(rest, power, divisor);
    }
    precise float magnitude = (float(rest) * (1.0 / 8388608.0)) * uintBitsToFloat(y_exponent << 23);
    float result = np_flip_sign(magnitude, x);
    bool is_defined = x_bits < 0x7f800000u && y_bits != 0u && y_bits <= 0x7f800000u;
    return is_defined ? (x_bits < y_bits ? x : result) : NP_NAN;
}

float np_fmod(float x, float y) { return np_fmod_of_significands(x, y); }

// One Newton step makes the roots of perfect squares exact.
float np_sqrt(float x) {
    float inverse = inversesqrt(x);
    precise float rough = x * inverse;
    precise float refined = fma(np_residual(x, rough, rough), 0.5 * inverse, rough);
    float root = x > 1e-30 && x < 1e38 ? refined : sqrt(x);
    return x > 0.0 && x < NP_INFINITY ? root : (x < 0.0 ? NP_NAN : x);
}

// x ** 0.5, which unlike the square root is positive for -0 and for minus infinity.
float np_power_root(float x) {
    bool is_extreme = np_magnitude_bits(x) == 0u || np_magnitude_bits(x) == 0x7f800000u;
    return np_sqrt(is_extreme ? np_absolute(x) : x);
}

float np_rsqrt(float x) {
    float pole = np_flip_sign(NP_INFINITY, x), inverse = inversesqrt(x);
    return x > 0.0 ? inverse : (x == 0.0 ? pole : NP_NAN);
}
