// The error function, its relatives, and the logarithm of the gamma function.
//
// exponential.glsl says how the polynomials were fitted.

float np_erf(float x) {
    float a = np_absolute(x), z = a * a;
    // erf(a) / a - 1, up to 1.
    float p = fma(7.806903e-05, z, -0.0007997853);
    p = fma(p, z, 0.005187162);
    p = fma(p, z, -0.026853347);
    p = fma(p, z, 0.11283579);
    p = fma(p, z, -0.37612626);
    p = fma(p, z, 0.12837917);
    // log2(erfc(a)), from 1 to 4, where erf has rounded to 1.
    precise float t = min(a, 4.0) - 1.0;
    float q = fma(0.0001954792, t, -0.002376722);
    q = fma(q, t, 0.013946043);
    q = fma(q, t, -0.059698775);
    q = fma(q, t, -1.2164017);
    q = fma(q, t, -3.8072214);
    q = fma(q, t, -2.6684167);
    // Scaled up, because a device with no fused fma may flush p * a to zero for the smallest normal floats.
    precise float scaled = a * 16.0, near = fma(p, scaled, scaled) * 0.0625, far = 1.0 - exp2(q);
    return np_flip_sign(a >= 1.0 ? far : near, x);
}

// GELU calls this in the epilogues of products, so one formula serves every argument.
float np_erfc(float x) {
    float a = min(np_absolute(x), 9.2);
    // erfc(a) * exp(a^2) * (1 + 2a) - 1 is small and smooth in t.
    precise float t = a / (a + 2.0);
    float p = fma(-0.2106847, t, 0.62845594);
    p = fma(p, t, -0.44932824);
    p = fma(p, t, -0.060990863);
    p = fma(p, t, -0.45593467);
    p = fma(p, t, 0.5471125);
    p = fma(p, t, 1.6701571);
    p = fma(p, t, -3.2837543);
    p = fma(p, t, 1.7432414);
    precise float excess = p * t, inverse = 1.0 / fma(2.0, a, 1.0), rough = fma(excess, inverse, inverse);
    precise float scaled = fma(np_residual(1.0, rough, 2.0 * a) + (excess - rough), inverse, rough);
    // The exponential magnifies the square's rounding error, so that is put back.
    uint shift;
    precise float square = a * a, fraction = np_exp_fraction(-square, shift);
    precise float growth = fma(np_residual(square, a, a), 1.0 + fraction, fraction);
    // From there on the tail is below the normal floats.
    float tail = a < 9.194549 ? np_shift_exponent(fma(scaled, growth, scaled), shift) : 0.0;
    return x >= 0.0 ? tail : (x < 0.0 ? 2.0 - tail : x);
}

// erf_inv(a) / a is smooth in w = -log(1 - a^2), and far out it is nearly linear in sqrt(w).
float np_erf_inv(float x) {
    float a = np_absolute(x);
    precise float w = -np_log((1.0 - a) * (1.0 + a));
    precise float t = w - 2.0, u = sqrt(max(w, 4.0)) - 3.0;
    float near = fma(8.2814495e-08, t, 2.3095048e-07);
    near = fma(near, t, -5.010176e-06);
    near = fma(near, t, 7.768159e-06);
    near = fma(near, t, 0.00021632825);
    near = fma(near, t, -0.0016922691);
    near = fma(near, t, -0.0019685074);
    near = fma(near, t, 0.24976808);
    near = fma(near, t, 1.3772153);
    float far = fma(1.3671784e-05, u, 0.00013007011);
    far = fma(far, u, -0.0003542879);
    far = fma(far, u, -7.482082e-05);
    far = fma(far, u, 0.0015235743);
    far = fma(far, u, -0.0035887414);
    far = fma(far, u, 0.0056755207);
    far = fma(far, u, -0.0076392535);
    far = fma(far, u, 0.009446172);
    far = fma(far, u, 1.0016751);
    far = fma(far, u, 2.8329768);
    precise float result = a * (w < 4.0 ? near : far);
    return np_flip_sign(a < 1.0 ? result : (a == 1.0 ? NP_INFINITY : NP_NAN), x);
}

// lgamma(1 + t), for |t| <= 1/2. Here and below, the factor t keeps the result accurate beside its zero.
float np_lgamma_near_one(float t) {
    float p = fma(-0.15484937, t, 0.17407387);
    p = fma(p, t, -0.066868685);
    p = fma(p, t, 0.06943913);
    p = fma(p, t, -0.11448727);
    p = fma(p, t, 0.12998036);
    p = fma(p, t, -0.14385858);
    p = fma(p, t, 0.16927022);
    p = fma(p, t, -0.20739314);
    p = fma(p, t, 0.27058718);
    p = fma(p, t, -0.40068528);
    p = fma(p, t, 0.822467);
    p = fma(p, t, -0.5772157);
    return p * t;
}

// lgamma(2 + t), for t in [-1/2, 2].
float np_lgamma_near_two(float t) {
    float p = fma(-3.968919e-06, t, 3.889685e-05);
    p = fma(p, t, -0.00017390055);
    p = fma(p, t, 0.00050610397);
    p = fma(p, t, -0.0012180058);
    p = fma(p, t, 0.0029033548);
    p = fma(p, t, -0.007382862);
    p = fma(p, t, 0.02057843);
    p = fma(p, t, -0.06735232);
    p = fma(p, t, 0.32246712);
    p = fma(p, t, 0.42278433);
    return p * t;
}

// Stirling's series, for a >= 4.
float np_lgamma_far(float a, float log_a) {
    float inverse = 1.0 / min(a, 1e30), z = inverse * inverse;
    float series = inverse * fma(fma(fma(-1.0 / 1680.0, z, 1.0 / 1260.0), z, -1.0 / 360.0), z, 1.0 / 12.0);
    precise float result = fma(a - 0.5, log_a - 1.0, 0.4189385332 + series);
    return result;
}

float np_lgamma(float x) {
    float a = np_absolute(x), log_a = np_log(a);
    precise float from_one = a < 0.5 ? x : a - 1.0, from_two = a - 2.0;
    precise float near_one = np_lgamma_near_one(from_one) - (a < 0.5 ? log_a : 0.0);
    float near_two = np_lgamma_near_two(from_two), far = np_lgamma_far(a, log_a);
    precise float result = a < 1.5 ? near_one : (a < 4.0 ? near_two : far);
    if (x <= -0.5) {
        // The reflection formula: gamma(-a) gamma(a) = -pi / (a sin(pi a)).
        precise float gap = abs(a - roundEven(a));
        precise float r = 3.141592654 * (gap > 0.25 ? 0.5 - gap : gap);
        float sine = np_sin_in_quadrant(r, gap > 0.25 ? 1u : 0u);
        result = gap > 0.0 ? -np_log(a * sine * 0.3183098862) - result : NP_INFINITY;
    }
    return x == 1.0 ? 0.0 : result;  // The polynomial's zero there is negative.
}
