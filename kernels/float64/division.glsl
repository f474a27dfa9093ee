// Quotients, remainders and square roots of float64.
//
// Vulkan promises only float32's accuracy for the built-in ones. Two steps of Newton's method mend that.

double np_divide(double x, double y) {
    // Halving the divisor's exponent moves the dividend towards the quotient, so neither leaves the range.
    double scale = packDouble2x32(uvec2(0u, (0x5fefffffu - (np_class_bits(y) >> 1)) & 0x7ff00000u));
    // A quotient near either end of the range is found further in, where its residual is exact.
    precise double size = abs(x * scale);
    int shift = size < 1e-130lf ? 400 : (size > 1e130lf ? -400 : 0);
    precise double dividend = x * np_power_of_two(shift) * scale, divisor = y * scale;
    precise double estimate = 1.0lf / divisor;
    precise double correction = estimate * (1.0lf - estimate * divisor);
    precise double reciprocal = np_isfinite(correction) ? estimate + correction : estimate;
    precise double rough = dividend * reciprocal;
    precise double refined = rough + np_residual(dividend, rough, divisor) * reciprocal;
    // The residual is NaN if an infinity took part, and a sum of zeros loses their sign.
    precise double quotient = (np_is_regular(refined) ? refined : rough) * np_power_of_two(-shift);
    return quotient;
}

// The significand as an integer of two words, and the exponent, which is 1 for a subnormal number.
uvec2 np_significand(double x, out int exponent) {
    uvec2 words = unpackDouble2x32(np_absolute(x));
    exponent = max(int(words.y >> 20), 1);
    return uvec2(words.x, words.y - (uint(exponent - 1) << 20));
}

// Exact: long division of the integer significands, a bit at a time.
double np_fmod(double x, double y) {
    bool is_defined = np_isfinite(x) && !np_isnan(y) && !np_is_zero(y);
    if (!is_defined || abs(x) < abs(y)) return is_defined ? x : NP_NAN64;
    int x_exponent, y_exponent;
    uvec2 digits = np_significand(x, x_exponent), divisor = np_significand(y, y_exponent), rest = uvec2(0u);
    // A normal divisor is too large for any but the last bit of the dividend to matter before it has come.
    int place = divisor.y >= 0x100000u ? 0 : 52;
    if (place == 0) rest = uvec2(digits.x >> 1 | digits.y << 31, digits.y >> 1);
    for (; place >= y_exponent - x_exponent; place--) {
        uint next = place < 0 ? 0u : ((place < 32 ? digits.x : digits.y) >> (place & 31)) & 1u, borrow;
        rest = uvec2(rest.x << 1 | next, rest.y << 1 | rest.x >> 31);
        uvec2 less = uvec2(usubBorrow(rest.x, divisor.x, borrow), rest.y - divisor.y);
        less.y -= borrow;
        if (less.y < 0x80000000u) rest = less;
    }
    precise double fraction = (double(rest.y) * 4294967296.0lf + double(rest.x)) * np_power_of_two(-52);
    precise double magnitude = fraction * np_power_of_two(y_exponent - 1023);
    return np_flip_sign(magnitude, x);
}

double np_sqrt(double x) {
    int shift = x < 1e-200lf ? 200 : (x > 1e200lf ? -200 : 0);
    precise double scaled = x * np_power_of_two(2 * shift);
    precise double inverse = inversesqrt(scaled);
    inverse += 0.5lf * inverse * (1.0lf - scaled * inverse * inverse);
    precise double rough = scaled * inverse;
    precise double root = (rough + np_residual(scaled, rough, rough) * (0.5lf * inverse)) * np_power_of_two(-shift);
    return np_less(0.0lf, x) && np_isfinite(x) ? root : (np_less(x, 0.0lf) ? NP_NAN64 : x);
}

double np_rsqrt(double x) { return np_divide(1.0lf, np_sqrt(x)); }
