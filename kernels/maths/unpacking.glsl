// Weights that are stored as a few bits each.

// field * scale + offset, for the unsigned field of `word` that starts at bit `shift` and stays in one half of it.
// GPUs convert integers to floats at an eighth of their usual rate. So the field stays where it is, and becomes
// the mantissa of a float whose exponent makes the field's lowest bit worth 1.
float np_unpack_field(uint word, uint shift, uint bits, float scale, float offset) {
    uint place = shift & 15u, bias = (150u - place) << 23;
    uint field = (word >> (shift & 16u)) & (((1u << bits) - 1u) << place);
    precise float level = uintBitsToFloat(field | bias) - uintBitsToFloat(bias);
    return fma(level, scale, offset);
}
