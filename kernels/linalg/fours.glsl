// An invocation's line of WIDTH numbers, from which unknowns are eliminated four at a time.
//
// Every step moves the line down by one vector, so that it has constant indices in a loop that is not unrolled.
// Numbers past WIDTH, or past a triangle's diagonal, may be anything. They reach only places that are used up.
const uint WIDTH = ${width}, FOURS = (WIDTH + 3u) / 4u;
#define Number ${type}
#define Vector ${vector}

Vector own[FOURS];

// The argument `four` counts in fours.
Vector load(uint sheet, uint line, uint four) {
    ${load}
}

// FACTORS(row) has the coefficients of the four `known` in the row that is so far below their first.
#define ELIMINATE(known, four, FACTORS) [[unroll]] for (uint first = 0u; first < FOURS; first += ${skipped}u) { \
    if (first > 0u && first + (four) >= FOURS) break; \
    [[unroll]] for (uint j = max(first, 1u); j < min(first + ${skipped}u, FOURS); j++) { \
        [[unroll]] for (uint part = 0u; part < 4u; part++) { \
            Vector factors = FACTORS(4u * j + part); \
            Number rest = own[j][part]; \
            [[unroll]] for (uint i = 0u; i < 4u; i++) rest = fma(-known[i], factors[i], rest); \
            own[j - 1u][part] = rest; \
        } } }
