// The error function of float64, its relatives, and the logarithm of the gamma function.
//
// Unless a comment says otherwise, a polynomial interpolates its function at Chebyshev's nodes, by mpmath.

// erf(x), for |x| <= 1.
double np_erf_near_zero(double x) {
    double z = x * x;
    double p = fma(5.957176147748911e-11lf, z, -1.1372848856791674e-09lf);
    p = fma(p, z, 1.4659775274047436e-08lf);
    p = fma(p, z, -1.6350312701054695e-07lf);
    p = fma(p, z, 1.6461000484121368e-06lf);
    p = fma(p, z, -1.4925595266831182e-05lf);
    p = fma(p, z, 0.0001205533111164271lf);
    p = fma(p, z, -0.000854832698083379lf);
    p = fma(p, z, 0.0052239776248180145lf);
    p = fma(p, z, -0.026866170645076792lf);
    p = fma(p, z, 0.11283791670954879lf);
    p = fma(p, z, -0.3761263890318375lf);
    p = fma(p, z, 0.1283791670955126lf);
    precise double result = x + p * x;
    return result;
}

// erfc(a) exp(a^2), for a from 1/2 to 28. Times 1 + 2 a, it is smooth in (a - 4) / (a + 4).
double np_scaled_erfc(double a) {
    precise double t = np_divide(a - 4.0lf, a + 4.0lf), divisor = 1.0lf + 2.0lf * a;
    double p = fma(-1.0476718674668371e-08lf, t, -1.2224048303152388e-08lf);
    p = fma(p, t, 1.0568025135820959e-07lf);
    p = fma(p, t, 6.702452833728971e-08lf);
    p = fma(p, t, -8.22559563206072e-07lf);
    p = fma(p, t, 2.9955790685567077e-07lf);
    p = fma(p, t, 5.7086428044048145e-06lf);
    p = fma(p, t, -1.12247322473501e-05lf);
    p = fma(p, t, -2.4398983809134553e-05lf);
    p = fma(p, t, 0.00015062249512264785lf);
    p = fma(p, t, -0.00019925671345040716lf);
    p = fma(p, t, -0.0007577734486762808lf);
    p = fma(p, t, 0.0050319699756138135lf);
    p = fma(p, t, -0.01619773403826592lf);
    p = fma(p, t, 0.03716751553818893lf);
    p = fma(p, t, -0.06633036581360713lf);
    p = fma(p, t, 0.09373283499828751lf);
    p = fma(p, t, -0.10103906603625375lf);
    p = fma(p, t, 0.0680970542546948lf);
    p = fma(p, t, 0.015379652102619027lf);
    p = fma(p, t, -0.13962111684056253lf);
    p = fma(p, t, 1.2329951186255526lf);
    return np_divide(p, divisor);
}

// erfc(a), for a >= 1/2.
double np_erfc_far(double a) {
    dvec2 near = dvec2(np_minimum(a, 28.0lf), 0.0lf);
    precise double result = np_scaled_erfc(near.x) * np_shifted_exp(-np_extended_product(near, near), 0);
    return result;
}

double np_erf(double x) {
    double a = np_absolute(x);
    return np_flip_sign(np_less(a, 1.0lf) ? np_erf_near_zero(a) : np_total(dvec2(1.0lf, -np_erfc_far(a))), x);
}

double np_erfc(double x) {
    if (np_less(abs(x), 0.5lf)) return np_total(dvec2(1.0lf, -np_erf_near_zero(x)));
    double tail = np_erfc_far(np_absolute(x));
    return np_signbit(x) ? np_total(dvec2(2.0lf, -tail)) : tail;
}

// Winitzki's approximation has three digits, and each step of Halley's method triples them.
double np_erf_inv(double x) {
    double a = np_absolute(x);
    if (!np_less(a, 1.0lf)) return np_equal(a, 1.0lf) ? np_flip_sign(NP_INFINITY64, x) : NP_NAN64;
    precise double rest = 1.0lf - a;
    double w = -np_log(rest * (1.0lf + a)), b = 4.3307lf - 0.5lf * w;
    double y = a < 0.1lf ? a * 0.886226925452758lf : sqrt(sqrt(b * b + w / 0.147lf) - b);
    [[unroll]] for (int step = 0; step < 3; step++) {
        precise double miss = a < 0.6lf ? np_erf_near_zero(y) - a : rest - np_erfc_far(y);
        double newton = miss * 0.886226925452758lf * np_exp(y * y);
        y -= np_divide(newton, 1.0lf + y * newton);
    }
    return np_flip_sign(y, x);
}

// lgamma(2 + t), for |t| <= 1/2. The factor t keeps the result accurate beside its zero.
double np_lgamma_near_two(double t) {
    double p = fma(6.379047507619774e-08lf, t, -1.3412819758517287e-07lf);
    p = fma(p, t, 2.0304806751615227e-07lf);
    p = fma(p, t, -4.303558760359961e-07lf);
    p = fma(p, t, 9.578663334114758e-07lf);
    p = fma(p, t, -2.0449201467015115e-06lf);
    p = fma(p, t, 4.374374916915131e-06lf);
    p = fma(p, t, -9.438458716242811e-06lf);
    p = fma(p, t, 2.050726741605779e-05lf);
    p = fma(p, t, -4.4926351103833334e-05lf);
    p = fma(p, t, 9.945750909889392e-05lf);
    p = fma(p, t, -0.00022315475074520367lf);
    p = fma(p, t, 0.0005096695248853096lf);
    p = fma(p, t, -0.0011927539120010226lf);
    p = fma(p, t, 0.002890510330738737lf);
    p = fma(p, t, -0.0073855510286681535lf);
    p = fma(p, t, 0.02058080842778457lf);
    p = fma(p, t, -0.06735230105319814lf);
    p = fma(p, t, 0.3224670334241132lf);
    p = fma(p, t, 0.42278433509846713lf);
    precise double result = p * t;
    return result;
}

// Stirling's series, for a >= 12.
double np_lgamma_far(double a) {
    double inverse = np_divide(1.0lf, a), z = inverse * inverse;
    double p = fma(1.0lf / 156.0lf, z, -691.0lf / 360360.0lf);
    p = fma(p, z, 1.0lf / 1188.0lf);
    p = fma(p, z, -1.0lf / 1680.0lf);
    p = fma(p, z, 1.0lf / 1260.0lf);
    p = fma(p, z, -1.0lf / 360.0lf);
    p = fma(p, z, 1.0lf / 12.0lf);
    precise double result = (a - 0.5lf) * (np_log(a) - 1.0lf) + (0.4189385332046727lf + p * inverse);
    return result;
}

// Steps of one lead to the neighbourhood of 2, and their factors make one logarithm.
double np_lgamma_of_positive(double a) {
    if (!np_less(a, 12.0lf)) return np_lgamma_far(a);
    double whole = roundEven(a);
    precise double t = a - whole, product = whole == 0.0lf ? a * (1.0lf + a) : (whole == 1.0lf ? a : 1.0lf);
    [[unroll]] for (int factor = 2; factor < 12; factor++) {
        product *= double(factor) < whole ? double(factor) + t : 1.0lf;
    }
    // Extended, because the two terms cancel in part between 1 and 1.5.
    dvec2 logarithm = np_log_extended(product) * (whole < 2.0lf ? -1.0lf : 1.0lf);
    precise double result = (np_lgamma_near_two(t) + logarithm.x) + logarithm.y;
    return np_is_zero(a) ? NP_INFINITY64 : result;
}

double np_lgamma(double x) {
    double a = np_absolute(x), right = np_lgamma_of_positive(a);
    if (!np_isfinite(x)) return a;
    if (!np_signbit(x) || a < 1e-17lf) return right;
    // gamma(-a) gamma(a) is -pi / (a sin(pi a)).
    precise double angle = 2.0lf * NP_HALF_PI64.x * abs(a - np_round_even(a));
    precise double left = -np_log(a * np_sin(angle) * 0.3183098861837907lf) - right;
    return angle == 0.0lf ? NP_INFINITY64 : left;
}
