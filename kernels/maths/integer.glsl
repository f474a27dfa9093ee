// Integer operations that GLSL leaves undefined for some operands, for each of the four types in kernels.
//
// Their guards depend on the second operand alone, so they fold away when it is a literal.

// Towards zero. A zero divisor gives 0, and the least integer divided by -1 wraps to itself.
uint np_divide(uint x, uint y) {
    uint quotient = x / max(y, 1u);
    return y == 0u ? 0u : quotient;
}

int np_divide(int x, int y) {
    bool is_special = y == 0 || y == -1;
    int quotient = x / (is_special ? 1 : y);
    return is_special ? x * y : quotient;
}

uint64_t np_divide(uint64_t x, uint64_t y) {
    uint64_t quotient = x / max(y, 1ul);
    return y == 0ul ? 0ul : quotient;
}

int64_t np_divide(int64_t x, int64_t y) {
    bool is_special = y == 0l || y == -1l;
    int64_t quotient = x / (is_special ? 1l : y);
    return is_special ? x * y : quotient;
}

// With the dividend's sign, and 0 for a zero divisor. GLSL's % is undefined for negative operands.
uint np_fmod(uint x, uint y) { return x % max(y, 1u); }

int np_fmod(int x, int y) { return y == 0 ? 0 : x - np_divide(x, y) * y; }

uint64_t np_fmod(uint64_t x, uint64_t y) { return x % max(y, 1ul); }

int64_t np_fmod(int64_t x, int64_t y) { return y == 0l ? 0l : x - np_divide(x, y) * y; }

// By squaring, with wrap-around. A negative exponent rounds towards zero, which spares only 1 and -1.
uint np_power(uint x, uint y) {
    uint power = 1u;
    [[unroll]] for (int bit = 0; bit < 32; bit++) {
        power *= ((y >> bit) & 1u) == 0u ? 1u : x;
        x *= x;
    }
    return power;
}

int np_power(int x, int y) {
    int power = int(np_power(uint(x), uint(y)));
    return y >= 0 || x == 1 || x == -1 ? power : 0;
}

uint64_t np_power(uint64_t x, uint64_t y) {
    uint64_t power = 1ul;
    [[unroll]] for (int bit = 0; bit < 64; bit++) {
        power *= ((y >> bit) & 1ul) == 0ul ? 1ul : x;
        x *= x;
    }
    return power;
}

int64_t np_power(int64_t x, int64_t y) {
    int64_t power = int64_t(np_power(uint64_t(x), uint64_t(y)));
    return y >= 0l || x == 1l || x == -1l ? power : 0l;
}

// A count that is negative or past the width shifts every bit out.
uint np_left_shift(uint x, uint count) { return count < 32u ? x << uint(count) : 0u; }

int np_left_shift(int x, int count) { return uint(count) < 32u ? x << uint(count) : 0; }

uint64_t np_left_shift(uint64_t x, uint64_t count) { return count < 64ul ? x << uint(count) : 0ul; }

int64_t np_left_shift(int64_t x, int64_t count) { return uint64_t(count) < 64ul ? x << uint(count) : 0l; }

uint np_right_shift(uint x, uint count) { return count < 32u ? x >> uint(count) : 0u; }

int np_right_shift(int x, int count) { return x >> uint(min(uint(count), 31u)); }

uint64_t np_right_shift(uint64_t x, uint64_t count) { return count < 64ul ? x >> uint(count) : 0ul; }

int64_t np_right_shift(int64_t x, int64_t count) { return x >> uint(min(uint64_t(count), 63ul)); }

// Counts among the lowest `bits` bits, because a narrow integer arrives with its sign extended.
int np_bit_count(uint x, int bits) { return bitCount(x << (32 - bits)); }

int np_bit_count(int x, int bits) { return np_bit_count(uint(x), bits); }

int np_bit_count(uint64_t x, int bits) {
    ivec2 counts = bitCount(unpackUint2x32(x << (64 - bits)));
    return counts.x + counts.y;
}

int np_bit_count(int64_t x, int bits) { return np_bit_count(uint64_t(x), bits); }
