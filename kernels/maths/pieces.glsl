// Cuts float32 into two bfloat16 pieces, so that `a * b` is nearly `a1 * b1 + a2 * b2`.
// compiler/templates/pieces.py explains why.

// Each piece is the upper half of a word. Those on the left are halved, so that the largest numbers can round up.
// Nothing here branches: a branch that was never taken slowed a product by half.
uvec2 np_pieces(float x, const bool is_left) {
    // Raising by 2^-8 and truncating errs no more than rounding does, and keeps NaN. Numbers just below a power of
    // two go up, so their second piece stays below it, and holds all that is left of an integer of 11 bits.
    uint first = floatBitsToUint(x * ((is_left ? 0.5 : 0.9375) * 1.00390625)) & 0xffff0000u;
    float rest = fma(uintBitsToFloat(first), is_left ? -1.875 : -1.0, x);
    // One addition scales and rounds. An infinity, whose rest is NaN, takes part in the first product only.
    uint second = floatBitsToUint(rest) + (is_left ? 0x00808000u : 0x01008000u);
    return uvec2(first, abs(rest) >= 1.17549435e-38 ? second : 0u);
}

// One piece at a time, as floats. An infinity's second piece is NaN, so these do not suit every product.
float np_first_piece(float x, const bool is_left) { return np_nearly_round_bf16(is_left ? x : x * 0.9375); }

float np_second_piece(float x, float first, const bool is_left) {
    precise float rest = fma(first, is_left ? -0.9375 : -1.0, x);
    return np_nearly_round_bf16(rest * 4.0);
}
