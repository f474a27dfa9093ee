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
