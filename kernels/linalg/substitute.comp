#version 450
// Forward substitution: the x for which a @ x is b, for a lower triangle `a` of order WIDTH.
//
// Work     One invocation for each right side, which it holds in registers.
// Slots    fours     the file of that name
//          shared    `columns` of the triangle in fours, each from the diagonal down
//          load_triangle, store
${preamble}

const uint THREADS = ${threads}, MATRICES = ${matrices}, SIDES = ${sides};
const uint GROUPS_PER_MATRIX = (SIDES - 1u) / THREADS + 1u;
const bool IS_UNIT = ${is_unit} == 1;
layout(local_size_x = THREADS) in;

${fours}
${shared}

Vector triangle_at(uint sheet, uint line, uint four) {
    ${load_triangle}
}

void store(uint sheet, uint row, uint column, Number value) {
    ${store}
}

void main() {
    uint sheet = GROUP / GROUPS_PER_MATRIX, side = GROUP % GROUPS_PER_MATRIX * THREADS + gl_LocalInvocationID.x;
    if (sheet >= MATRICES) return;
    [[unroll]] for (uint j = 0u; j < FOURS; j++) own[j] = load(sheet, min(side, SIDES - 1u), j);
    [[unroll]] for (uint first = 0u; first < WIDTH * FOURS; first += THREADS) {
        uint item = first + gl_LocalInvocationID.x, row = item / FOURS, four = item % FOURS;
        Vector factors = triangle_at(sheet, min(row, WIDTH - 1u), four);
        if (row < WIDTH && row >= 4u * four) columns[four][row - 4u * four] = factors;
    }
    barrier();
    if (side >= SIDES) return;

    [[dont_unroll]] for (uint four = 0u; four < FOURS; four++) {
        Vector known = own[0];
        [[unroll]] for (uint i = 0u; i < 4u; i++) {
            Vector factors = columns[four][i];
            [[unroll]] for (uint j = 0u; j < i; j++) known[i] = fma(-known[j], factors[j], known[i]);
            if (!IS_UNIT) known[i] = np_divide(known[i], factors[i]);
        }
        [[unroll]] for (uint i = 0u; i < 4u; i++) {
            if (WIDTH % 4u == 0u || 4u * four + i < WIDTH) store(sheet, 4u * four + i, side, known[i]);
        }
#define FACTORS(row) columns[four][row]
        ELIMINATE(known, four, FACTORS)
    }
}
