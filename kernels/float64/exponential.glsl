// Exponentials of float64, and the hyperbolic and logistic functions made from them.

// log(2), extended. The first part is short, so its product with any exponent is exact.
#define NP_LN_2_64 dvec2(0.6931471805592082lf, 7.371002565167799e-13lf)

// Returns f as an extended number, where exp(x) = (1 + f) * 2^n. Far outside the range of results, x is clamped.
dvec2 np_exp_fraction(dvec2 x, out int n) {
    bool is_near = abs(x.x) < 800.0lf;
    double upper = is_near ? x.x : np_flip_sign(800.0lf, x.x), lower = is_near ? x.y : 0.0lf;
    double whole = roundEven(upper * 1.4426950408889634lf);
    n = int(whole);
    precise double exact = upper - whole * NP_LN_2_64.x, rest = lower - whole * NP_LN_2_64.y;
    dvec2 r = np_extended_sum(exact, rest);
    // Taylor's series, for |r| <= log(2) / 2.
    double p = fma(1.0lf / 87178291200.0lf, r.x, 1.0lf / 6227020800.0lf);
    p = fma(p, r.x, 1.0lf / 479001600.0lf);
    p = fma(p, r.x, 1.0lf / 39916800.0lf);
    p = fma(p, r.x, 1.0lf / 3628800.0lf);
    p = fma(p, r.x, 1.0lf / 362880.0lf);
    p = fma(p, r.x, 1.0lf / 40320.0lf);
    p = fma(p, r.x, 1.0lf / 5040.0lf);
    p = fma(p, r.x, 1.0lf / 720.0lf);
    p = fma(p, r.x, 1.0lf / 120.0lf);
    p = fma(p, r.x, 1.0lf / 24.0lf);
    p = fma(p, r.x, 1.0lf / 6.0lf);
    p = fma(p, r.x, 1.0lf / 2.0lf);
    precise double curve = p * (r.x * r.x) + (r.y + r.y * r.x);
    return dvec2(r.x, curve);
}

// exp(x) * 2^shift.
double np_shifted_exp(dvec2 x, int shift) {
    int n;
    dvec2 f = np_exp_fraction(x, n);
    dvec2 linear = np_extended_sum(1.0lf, f.x);
    // Two factors, because the whole power may be out of range. The second product overflows or underflows.
    int first = n >> 1;
    precise double result = (linear.x + (linear.y + f.y)) * np_power_of_two(first);
    result *= np_power_of_two(n + shift - first);
    return np_isnan(x.x) ? x.x : result;
}

double np_exp(double x) { return np_shifted_exp(dvec2(x, 0.0lf), 0); }

double np_exp2(double x) {
    double near = np_less(2000.0lf, abs(x)) ? np_flip_sign(2000.0lf, x) : x;
    return np_shifted_exp(np_extended_product(dvec2(near, 0.0lf), dvec2(0.6931471805599453lf, 2.3190468138462996e-17lf)), 0);
}

double np_expm1(double x) {
    int n;
    dvec2 f = np_exp_fraction(dvec2(clamp(x, -40.0lf, 710.0lf), 0.0lf), n);
    double half_power = np_power_of_two(n - 1);
    precise double constant = half_power - 0.5lf, slope = half_power * f.x;
    dvec2 linear = np_extended_sum(constant, slope);
    precise double result = 2.0lf * (linear.x + (linear.y + half_power * f.y));
    return np_less(1e-17lf, abs(x)) ? result : x;
}

double np_logistic(double x) {
    double decay = np_exp(np_negative(np_absolute(x)));
    return np_divide(np_signbit(x) ? decay : 1.0lf, np_total(dvec2(1.0lf, decay)));
}

double np_cosh(double x) {
    double growth = np_shifted_exp(dvec2(np_absolute(x), 0.0lf), -1);
    return np_total(dvec2(growth, np_divide(0.25lf, growth)));
}

double np_sinh(double x) {
    double a = np_absolute(x), z = a * a;
    double p = fma(1.0lf / 121645100408832000.0lf, z, 1.0lf / 355687428096000.0lf);
    p = fma(p, z, 1.0lf / 1307674368000.0lf);
    p = fma(p, z, 1.0lf / 6227020800.0lf);
    p = fma(p, z, 1.0lf / 39916800.0lf);
    p = fma(p, z, 1.0lf / 362880.0lf);
    p = fma(p, z, 1.0lf / 5040.0lf);
    p = fma(p, z, 1.0lf / 120.0lf);
    p = fma(p, z, 1.0lf / 6.0lf);
    double growth = np_shifted_exp(dvec2(a, 0.0lf), -1);
    precise double near = a + p * z * a, far = growth - np_divide(0.25lf, growth);
    return np_flip_sign(np_less(a, 1.0lf) ? near : far, x);
}

double np_tanh(double x) {
    double a = np_absolute(x), t = np_expm1(2.0lf * np_minimum(a, 20.0lf));
    bool is_near = np_less(a, 0.55lf);
    double share = np_divide(is_near ? t : 2.0lf, np_total(dvec2(t, 2.0lf)));
    return np_flip_sign(is_near ? share : np_total(dvec2(1.0lf, -share)), x);
}
