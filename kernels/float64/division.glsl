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

// For whole numbers and a modulus in [2^52, 2^53): the residue nearest to 0, of an `a` within twice the modulus.
double np_residue(double a, double modulus, double inverse) {
    precise double residue = a - floor(a * inverse + 0.5lf) * modulus;
    return residue;
}

// Unlike `np_upper_half`, it leaves a rest of only 26 bits, so that all products of halves are exact.
double np_rounded_half(double x) {
    uvec2 words = unpackDouble2x32(x);
    uint carry, low = uaddCarry(words.x, 0x4000000u, carry);
    return np_upper_half(packDouble2x32(uvec2(low, words.y + carry)));
}

// A product, and exactly what its rounding lost.
dvec2 np_exact_product(double a, double b) {
    dvec2 upper = dvec2(np_rounded_half(a), np_rounded_half(b));
    precise dvec2 lower = dvec2(a, b) - upper;
    precise double product = a * b;
    precise double lost = upper.x * upper.y - product + upper.x * lower.y + lower.x * upper.y + lower.x * lower.y;
    return dvec2(product, lost);
}

// The residue of the product of two residues. The first quotient may be off by one, and the second mends it.
double np_residue_of_product(double a, double b, double modulus, double inverse) {
    dvec2 product = np_exact_product(a, b);
    dvec2 multiple = np_exact_product(floor(product.x * inverse + 0.5lf), modulus);
    precise double high = product.x - multiple.x, low = product.y - multiple.y;
    precise double residue = (high - floor((high + low) * inverse + 0.5lf) * modulus) + low;
    return residue;
}

double np_whole_significand(double x, out int exponent) {
    uvec2 words = np_significand(x, exponent);
    return double(words.y) * 4294967296.0lf + double(words.x);
}

// Exact: the residue of x's significand times a power of two, by y's significand. A large power is found by squaring.
double np_fmod(double x, double y) {
    bool is_defined = np_isfinite(x) && !np_isnan(y) && !np_is_zero(y);
    if (!is_defined || abs(x) < abs(y)) return is_defined ? x : NP_NAN64;
    int x_exponent, y_exponent, own_exponent;
    double digits = np_whole_significand(x, x_exponent);
    // The second call scales up the significand of a subnormal y.
    double modulus = np_whole_significand(np_whole_significand(y, y_exponent), own_exponent);
    int scaled_by = 1075 - own_exponent, places = x_exponent - y_exponent + scaled_by;
    double inverse = np_divide(1.0lf, modulus), power = np_power_of_two(places < 52 ? places : places >> 6);
    if (places >= 52) {
        [[unroll]] for (int bit = 5; bit >= 0; bit--) {
            double other = np_residue(power * double(1 + (places >> bit & 1)), modulus, inverse);
            power = np_residue_of_product(power, other, modulus, inverse);
        }
    }
    double rest = np_residue_of_product(np_residue(digits, modulus, inverse), power, modulus, inverse);
    precise double fraction = (rest < 0.0lf ? rest + modulus : np_absolute(rest)) * np_power_of_two(-52 - scaled_by);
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
