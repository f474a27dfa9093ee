#version 450
// The first WIDTH columns of Cholesky's factor, from those of the matrix. Both are stored transposed.
//
// Work     One invocation for each row, which moves through its registers as in substitute.comp. All rows need
//          the top WIDTH, so each workgroup factors those again, and has THREADS - WIDTH rows of its own.
// Slots    shared    two `columns` of the top, from the diagonal down. Steps use them in turn
//          load, store
${preamble}

const uint THREADS = ${threads}, MATRICES = ${matrices}, WIDTH = ${width}, HEIGHT = ${height};
const uint GROUPS_PER_MATRIX = ${groups_per_matrix};
layout(local_size_x = THREADS) in;

#define Number ${type}
${shared}

Number load(uint sheet, uint column, uint row) {
    ${load}
}

void store(uint sheet, uint column, uint row, Number value) {
    ${store}
}

void main() {
    uint sheet = GROUP / GROUPS_PER_MATRIX, part = GROUP % GROUPS_PER_MATRIX;
    if (sheet >= MATRICES) return;
    bool is_top = gl_LocalInvocationID.x < WIDTH;
    uint row = gl_LocalInvocationID.x + (is_top ? 0u : part * (THREADS - WIDTH));
    bool stores = is_top ? part == 0u : row < HEIGHT;
    Number own[WIDTH];
    [[unroll]] for (uint j = 0u; j < WIDTH; j++) own[j] = load(sheet, j, min(row, HEIGHT - 1u));

    [[dont_unroll]] for (uint k = 0u; k < WIDTH; k++) {
        if (is_top) columns[k % 2u][(row + WIDTH - k) % WIDTH] = own[0];
        barrier();
        Number square = columns[k % 2u][0], root = np_sqrt(square), factor = np_divide(own[0], square);
        if (stores) store(sheet, k, row, row > k ? np_divide(own[0], root) : (row == k ? root : Number(0)));
        [[unroll]] for (uint j = 1u; j < WIDTH; j++) own[j - 1u] = fma(-factor, columns[k % 2u][j], own[j]);
    }
}
