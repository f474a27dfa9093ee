// Arithmetic past float64's precision. An extended number is a dvec2 that stands for the sum of its parts.
//
// fma need not be fused, so products are made exact by splitting their factors in two.

double np_upper_half(double x) { return packDouble2x32(unpackDouble2x32(x) & uvec2(0xf8000000u, ~0u)); }

// x - a * b without the product's rounding, for x close to a * b.
double np_residual(double x, double a, double b) {
    double a_upper = np_upper_half(a), b_upper = np_upper_half(b);
    precise double a_lower = a - a_upper, b_lower = b - b_upper;
    precise double rest = x - a_upper * b_upper - a_upper * b_lower - a_lower * b_upper - a_lower * b_lower;
    return rest;
}

dvec2 np_extended_sum(double a, double b) {
    precise double sum = a + b;
    precise double from_b = sum - a;
    precise double lost = (a - (sum - from_b)) + (b - from_b);
    return dvec2(sum, lost);
}

dvec2 np_extended_product(dvec2 a, dvec2 b) {
    precise double product = a.x * b.x;
    precise double lost = (a.x * b.y + a.y * b.x) - np_residual(product, a.x, b.x);
    return dvec2(product, lost);
}

double np_total(dvec2 x) {
    precise double total = x.x + x.y;
    return total;
}
