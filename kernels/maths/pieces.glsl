// Cuts float32 into two bfloat16 pieces, so that `a * b` is nearly `a1 * b1 + a2 * b2`.
// compiler/templates/pieces.py explains why. A piece is the upper half of a word, whose lower half is junk.

// For a finite number that is not among the largest. Otherwise `rest` is not finite.
uvec2 np_usual_pieces(float x, const bool is_left, out float rest) {
    // On the left, numbers just below a power of two round up. Their second piece then stays below it too, and
    // so holds all that is left of an integer of 11 bits.
    uint first = (is_left ? floatBitsToUint(x * 1.00390625) : floatBitsToUint(x * 0.9375) + 0x8000u) & 0xffff0000u;
    precise float exact_rest = fma(uintBitsToFloat(first), is_left ? -0.9375 : -1.0, x);
    rest = exact_rest;
    return uvec2(first, floatBitsToUint(rest * 4.0) + 0x8000u);
}

// An infinity takes part in the first product only. A number that would round to one is rounded down.
uvec2 np_pieces(float x, const bool is_left) {
    uint bits = floatBitsToUint(x), size = bits & 0x7fffffffu;
    float rest;
    uvec2 usual = np_usual_pieces(x, is_left, rest);
    if (size >= 0x7f800000u) return uvec2(size > 0x7f800000u ? 0x7fc00000u : bits, 0u);
    if (!is_left || size < 0x7f7f0000u) return usual;
    precise float largest_rest = fma(uintBitsToFloat(bits & 0xffff0000u), -0.9375, x);
    return uvec2(bits & 0xffff0000u, floatBitsToUint(largest_rest * 4.0) + 0x8000u);
}

// One piece at a time, as floats. An infinity's second piece is NaN, so these do not suit every product.
float np_first_piece(float x, const bool is_left) { return np_nearly_round_bf16(is_left ? x : x * 0.9375); }

float np_second_piece(float x, float first, const bool is_left) {
    precise float rest = fma(first, is_left ? -0.9375 : -1.0, x);
    return np_nearly_round_bf16(rest * 4.0);
}
