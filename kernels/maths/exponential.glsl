// Exponentials, and the hyperbolic and logistic functions made from them.
//
// Every polynomial in this folder is a minimax fit of its function's relative error, by Lawson's reweighted
// least squares on 300 Chebyshev nodes against mpmath. Coefficients were rounded to float32 from the lowest
// order up, with the others fitted again after each.

#define NP_LOG2_E 1.442695041

// log(2), extended. The first part is short, so its product with any exponent is exact.
#define NP_LN_2 vec2(0.693145752, 1.4286068e-06)

// Adding this to a small number rounds it to an integer, and leaves that integer in the sum's low bits.
#define NP_ROUNDER 12582912.0

// exp(r) - 1 - r, for |r| <= log(2) / 2.
float np_exp_curve(float r) {
    float p = fma(0.0013820742, r, 0.008368676);
    p = fma(p, r, 0.041668266);
    p = fma(p, r, 0.16666521);
    p = fma(p, r, 0.49999994);
    return p * (r * r);
}

// Returns f, where exp(x) = (1 + f) * 2^n. `shift` is n, in the place of a float's exponent field.
float np_exp_fraction(float x, out uint shift) {
    precise float rounded = fma(x, NP_LOG2_E, NP_ROUNDER);
    precise float n = rounded - NP_ROUNDER;
    precise float r = fma(n, -NP_LN_2.y, fma(n, -NP_LN_2.x, x));
    shift = floatBitsToUint(rounded) << 23;
    precise float fraction = r + np_exp_curve(r);
    return fraction;
}

float np_shift_exponent(float x, uint shift) { return uintBitsToFloat(floatBitsToUint(x) + shift); }

// `value` where x is in [least, most], 0 below, infinity above and NaN for NaN.
float np_saturate(float value, float x, float least, float most) {
    precise float beyond = x + NP_INFINITY;
    return x < least ? 0.0 : (x <= most ? value : beyond);
}

float np_exp(float x) {
    uint shift;
    precise float significand = 1.0 + np_exp_fraction(x, shift);
    return np_saturate(np_shift_exponent(significand, shift), x, -87.33654, 88.72283);
}

// exp of an extended number, close enough to correct rounding that a representable power comes out exact.
float np_exp_extended(vec2 x) {
    precise float total = x.x + x.y;
    precise float rounded = fma(total, NP_LOG2_E, NP_ROUNDER);
    precise float n = rounded - NP_ROUNDER;
    precise float upper = fma(n, -NP_LN_2.x, x.x), lower = fma(n, -NP_LN_2.y, x.y);
    vec2 r = np_extended_sum(upper, lower);
    vec2 linear = np_extended_sum(1.0, r.x);
    precise float significand = linear.x + (np_exp_curve(r.x) + fma(r.y, linear.x, linear.y));
    // Two factors, because 2^n itself may be out of range. The second product overflows or underflows.
    int first = int(n) >> 1, second = int(n) - first;
    precise float result = significand * np_shift_exponent(1.0, uint(first) << 23);
    result *= np_shift_exponent(1.0, uint(second) << 23);
    return np_saturate(result, x.x, -110.0, 110.0);
}

float np_exp2(float x) {
    precise float rounded = x + NP_ROUNDER;
    precise float r = (x - (rounded - NP_ROUNDER)) * 0.6931471806;
    precise float significand = 1.0 + (r + np_exp_curve(r));
    return np_saturate(np_shift_exponent(significand, floatBitsToUint(rounded) << 23), x, -126.0, 127.99999);
}

float np_expm1(float x) {
    uint shift;
    float fraction = np_exp_fraction(x, shift);
    float half_power = np_shift_exponent(0.5, shift);
    precise float result = 2.0 * fma(half_power, fraction, half_power - 0.5);
    result = np_saturate(result, x, -18.0, 88.72283);
    return abs(x) < 1e-8 ? x : (x < -18.0 ? -1.0 : result);
}

float np_logistic(float x) {
    float decay = np_exp(-abs(x));
    precise float upper = 1.0 / (1.0 + decay);
    precise float lower = decay * upper;
    // NVIDIA's compiler loses a NaN on the way here.
    return np_isnan(x) ? x : (x < 0.0 ? lower : upper);
}

// exp(a) / 2 for a >= 0, which stays finite a little longer than exp(a).
float np_half_exp(float a) {
    uint shift;
    precise float significand = 1.0 + np_exp_fraction(a, shift);
    return np_saturate(np_shift_exponent(significand, shift - (1u << 23)), a, 0.0, 89.415985);
}

float np_cosh(float x) {
    float growth = np_half_exp(abs(x));
    precise float result = growth + 0.25 / min(growth, 1e30);
    return result;
}

float np_sinh(float x) {
    float a = np_absolute(x), z = a * a;
    float p = fma(2.7822132e-06, z, 0.00019842896);
    p = fma(p, z, 0.0083333105);
    p = fma(p, z, 0.16666667);
    float growth = np_half_exp(a);
    precise float near = fma(p * z, a, a), far = growth - 0.25 / min(growth, 1e30);
    return np_flip_sign(a < 1.0 ? near : far, x);
}

// The built-in exp2 loses accuracy as its argument grows, but its share of the result shrinks faster.
float np_tanh(float x) {
    float a = np_absolute(x), z = a * a;
    float p = fma(0.0017417567, z, -0.0076658125);
    p = fma(p, z, 0.021457793);
    p = fma(p, z, -0.053894535);
    p = fma(p, z, 0.1333272);
    p = fma(p, z, -0.33333316);
    precise float near = fma(p * z, a, a);
    precise float far = 1.0 - 2.0 / (exp2(min(a, 10.0) * (2.0 * NP_LOG2_E)) + 1.0);
    return np_flip_sign(a >= 0.75 ? far : near, x);
}
