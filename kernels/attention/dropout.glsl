// For attention with dropout. A row's total is that of all its weights, and only the values miss those that
// are dropped. A forward pass applies the gain once for each row, as it divides.
const bool SELECTS = ${selects};
float gain;

float load_gain() {
    ${gain}
}

// Bit i says whether the key 32 * word + i is kept.
uint kept_keys(uint query, uint word) {
    ${word}
}

bool has_weights(uint query) {
    ${has_weights}
}

// A weight, or its slope. The remainders change nothing, but show the driver which elements share a word.
float dropped(uint turn, uint i, uint j, float x) {
    uint key = KEY(turn, i % OWN, j % OTHER);
    bool survives = (kept_keys(QUERY(turn, i, j), key / 32u) & 1u << key % 32u) != 0u;
    precise float product = x * float(survives);
    return SELECTS ? (survives ? x : 0.0) : product;
}

#define WITH_GAIN(x) ((x) * gain)
// A query with no weights left gives 0, whatever its scores. For any other, a NaN here is in the total too.
#define FOR_VALUES(shrink) ((floatBitsToUint(shrink) & 0x7fffffffu) > 0x7f800000u ? 0.0 : (shrink))
#define DIVISOR(query, total) (has_weights(query) ? (total) / gain : 1.0)
