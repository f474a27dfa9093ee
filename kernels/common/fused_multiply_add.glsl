// Shorter versions of functions in kernels/maths, for devices whose fma rounds only once.

float np_residual(float x, float a, float b) {
    precise float rest = fma(-a, b, x);
    return rest;
}

// No product is split, so nothing underflows and the divisor needs no scaling.
float np_reciprocal(float x) {
    precise float rough = 1.0 / x;
    precise float refined = fma(np_residual(1.0, rough, x), rough, rough);
    return abs(refined) > 0.0 ? refined : rough;
}

// A moderate quotient is estimated to within one. What is left over is a multiple of the divisor's last
// digit, and no larger than the divisor, so it is exact.
float np_fmod(float x, float y) {
    float dividend = np_absolute(x), divisor = np_absolute(y);
    if (!(divisor > 1e-30 && divisor < 1e30 && dividend < 1048576.0 * divisor)) {
        return np_fmod_of_significands(x, y);
    }
    precise float rest = np_residual(dividend, roundEven(dividend * (1.0 / divisor)), divisor);
    precise float magnitude = rest < 0.0 ? rest + divisor : rest;
    return dividend < divisor ? x : np_flip_sign(magnitude, x);
}
