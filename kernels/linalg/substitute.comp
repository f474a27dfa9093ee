#version 450
// Forward substitution: the x for which a @ x is b, for a lower triangle `a` of order WIDTH.
//
// Work     One invocation for each right side, which it holds in registers. Every step moves its numbers down
//          by one place, so that they have constant indices in a loop that is not unrolled.
// Slots    shared    `columns` of the triangle, each from the diagonal down
//          load_triangle, load, store
${preamble}

const uint THREADS = ${threads}, MATRICES = ${matrices}, WIDTH = ${width}, SIDES = ${sides};
const uint GROUPS_PER_MATRIX = (SIDES - 1u) / THREADS + 1u;
const bool IS_UNIT = ${is_unit} == 1;
layout(local_size_x = THREADS) in;

#define Number ${type}
${shared}

Number triangle_at(uint sheet, uint row, uint column) {
    ${load_triangle}
}

Number load(uint sheet, uint row, uint column) {
    ${load}
}

void store(uint sheet, uint row, uint column, Number value) {
    ${store}
}

void main() {
    uint sheet = GROUP / GROUPS_PER_MATRIX, side = GROUP % GROUPS_PER_MATRIX * THREADS + gl_LocalInvocationID.x;
    if (sheet >= MATRICES) return;
    Number own[WIDTH];
    [[unroll]] for (uint j = 0u; j < WIDTH; j++) own[j] = load(sheet, j, min(side, SIDES - 1u));
    [[unroll]] for (uint first = 0u; first < WIDTH * WIDTH; first += THREADS) {
        uint item = first + gl_LocalInvocationID.x, row = item / WIDTH, column = item % WIDTH;
        // What lies above the diagonal goes to the end, where it meets only places that are used up.
        if (row < WIDTH) columns[column][(row + WIDTH - column) % WIDTH] = triangle_at(sheet, row, column);
    }
    barrier();
    if (side >= SIDES) return;

    [[dont_unroll]] for (uint k = 0u; k < WIDTH; k++) {
        Number known = IS_UNIT ? own[0] : np_divide(own[0], columns[k][0]);
        store(sheet, k, side, known);
        [[unroll]] for (uint j = 1u; j < WIDTH; j++) own[j - 1u] = fma(-known, columns[k][j], own[j]);
    }
}
