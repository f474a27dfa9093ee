// Logarithms of float64, and the powers and inverse hyperbolic functions made from them.
//
// With s = (m - 1) / (m + 1), log(m) = 2 (s + s^3 / 3 + s^5 / 5 + ...).

// Returns m in about [sqrt(1/2), sqrt(2)), where |x| = m * 2^exponent, for finite x other than 0.
double np_split_exponent(double x, out double exponent) {
    uvec2 words = unpackDouble2x32(np_absolute(x));
    // A subnormal's bits count its multiples of 2^-1074. Converting them works on devices that flush, too.
    bool is_subnormal = words.y < 0x100000u;
    if (is_subnormal) words = unpackDouble2x32(double(words.y) * 4294967296.0lf + double(words.x));
    int power = (int(words.y) - 0x3fe6a09e) >> 20;
    exponent = double(is_subnormal ? power - 1074 : power);
    return packDouble2x32(uvec2(words.x, words.y - (uint(power) << 20)));
}

// The series from its third term on, divided by s^5. z is s^2.
double np_log_series(double z) {
    double p = fma(1.0lf / 25.0lf, z, 1.0lf / 23.0lf);
    p = fma(p, z, 1.0lf / 21.0lf);
    p = fma(p, z, 1.0lf / 19.0lf);
    p = fma(p, z, 1.0lf / 17.0lf);
    p = fma(p, z, 1.0lf / 15.0lf);
    p = fma(p, z, 1.0lf / 13.0lf);
    p = fma(p, z, 1.0lf / 11.0lf);
    p = fma(p, z, 1.0lf / 9.0lf);
    p = fma(p, z, 1.0lf / 7.0lf);
    p = fma(p, z, 1.0lf / 5.0lf);
    return p;
}

// `value` where x is positive and finite, and elsewhere what every logarithm gives.
double np_log_limits(double value, double x) {
    double limit = np_is_zero(x) ? np_negative(NP_INFINITY64) : (np_signbit(x) ? NP_NAN64 : x);
    return np_is_regular(x) && !np_signbit(x) ? value : limit;
}

double np_log(double x) {
    double exponent;
    precise double f = np_split_exponent(x, exponent) - 1.0lf, divisor = 2.0lf + f;
    double s = np_divide(f, divisor), z = s * s;
    // 2 s is f - s f, which keeps the quotient's error out of the leading term.
    precise double rest = s * (2.0lf * z * fma(np_log_series(z), z, 1.0lf / 3.0lf) - f);
    precise double result = exponent * NP_LN_2_64.x + (f + (rest + exponent * NP_LN_2_64.y));
    return np_log_limits(result, x);
}

// log|x| to about 64 bits, for finite x other than 0.
dvec2 np_log_extended(double x) {
    double exponent;
    precise double f = np_split_exponent(x, exponent) - 1.0lf;
    dvec2 divisor = np_extended_sum(2.0lf, f);
    double upper = np_divide(f, divisor.x);
    precise double lower = (np_residual(f, upper, divisor.x) - upper * divisor.y) / divisor.x;
    dvec2 s = dvec2(upper, lower), square = np_extended_product(s, s), cube = np_extended_product(square, s);
    dvec2 second = np_extended_product(cube, dvec2(0.3333333333333333lf, 1.850371707708594e-17lf));
    dvec2 fraction = np_extended_sum(s.x, second.x);
    precise double later = np_total(cube) * np_total(square) * np_log_series(square.x);
    precise double whole = exponent * NP_LN_2_64.x, rest = later + (fraction.y + (s.y + second.y));
    dvec2 leading = np_extended_sum(whole, 2.0lf * fraction.x);
    precise double trailing = 2.0lf * rest + (exponent * NP_LN_2_64.y + leading.y);
    return np_extended_sum(leading.x, trailing);
}

// Extended, so that powers of the base give whole numbers.
double np_log2(double x) {
    const dvec2 factor = dvec2(1.4426950408889634lf, 2.0355273740931033e-17lf);
    return np_log_limits(np_total(np_extended_product(np_log_extended(x), factor)), x);
}

double np_log10(double x) {
    const dvec2 factor = dvec2(0.4342944819032518lf, 1.098319650216765e-17lf);
    return np_log_limits(np_total(np_extended_product(np_log_extended(x), factor)), x);
}

// The logarithm of the rounded sum, plus its slope times what the rounding lost.
double np_log1p(double x) {
    dvec2 sum = np_extended_sum(1.0lf, x);
    double correction = np_less(0.0lf, sum.x) && sum.x < 1e17lf ? np_divide(sum.y, sum.x) : 0.0lf;
    return np_less(abs(x), 1e-17lf) ? x : np_total(dvec2(np_log(sum.x), correction));
}

double np_cbrt(double x) {
    dvec2 third = np_extended_product(np_log_extended(x), dvec2(0.3333333333333333lf, 1.850371707708594e-17lf));
    return np_is_regular(x) ? np_flip_sign(np_shifted_exp(third, 0), x) : x;
}

double np_power(double x, double y) {
    // Past this, every base but 1 has overflowed or vanished, and the extended product must stay finite.
    double exponent = clamp(y, -1e30lf, 1e30lf);
    double magnitude = np_shifted_exp(np_extended_product(np_log_extended(x), dvec2(exponent, 0.0lf)), 0);
    double limit = np_is_zero(x) == np_signbit(y) ? NP_INFINITY64 : 0.0lf;
    bool is_whole = floor(exponent) == exponent;
    bool is_odd = is_whole && floor(0.5lf * exponent) != 0.5lf * exponent;
    double result = np_flip_sign(np_is_regular(x) ? magnitude : limit, is_odd ? x : 1.0lf);
    bool is_complex = np_signbit(x) && np_is_regular(x) && !is_whole;
    result = is_complex || !np_are_ordered(x, y) ? NP_NAN64 : result;
    return np_equal(x, 1.0lf) || np_is_zero(y) ? 1.0lf : result;
}

// In arcsinh and arccosh a huge argument's square would overflow, and there both equal log(2 x).
double np_log1p_or_doubled(double excess, double x) {
    bool is_huge = np_less(1e17lf, x);
    double logarithm = np_log1p(is_huge ? x : excess);
    return is_huge ? np_total(dvec2(logarithm, 0.6931471805599453lf)) : logarithm;
}

double np_arcsinh(double x) {
    double a = np_absolute(x);
    precise double square = a * a, excess = a + np_divide(square, 1.0lf + np_sqrt(1.0lf + square));
    return np_flip_sign(np_log1p_or_doubled(excess, a), x);
}

double np_arccosh(double x) {
    precise double t = x - 1.0lf, excess = t + np_sqrt(t * t + 2.0lf * t);
    return np_less_equal(1.0lf, x) ? np_log1p_or_doubled(excess, x) : NP_NAN64;
}

double np_arctanh(double x) {
    double a = np_absolute(x);
    precise double twice = 2.0lf * a, ratio = np_divide(twice, 1.0lf - a);
    // For a small argument, this form keeps the quotient's error out of the leading term.
    precise double excess = a < 0.5lf ? twice + ratio * a : ratio, result = 0.5lf * np_log1p(excess);
    return np_flip_sign(np_less_equal(a, 1.0lf) ? result : NP_NAN64, x);
}
