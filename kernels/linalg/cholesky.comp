#version 450
// The first WIDTH columns of Cholesky's factor, from those of the matrix. Both are stored transposed.
//
// Work     One invocation for each row, which it holds in registers. All rows need the TOP ones, so each
//          workgroup factors those again, and has THREADS - TOP rows of its own.
// Slots    fours     the file of that name
//          shared    a step's `corner` of 4 x 4 before it is factored, and its finished `columns` of the top rows
//          store
${preamble}

const uint THREADS = ${threads}, MATRICES = ${matrices}, HEIGHT = ${height};
const uint GROUPS_PER_MATRIX = ${groups_per_matrix};
layout(local_size_x = THREADS) in;

${fours}
${shared}
const uint TOP = 4u * FOURS;

void store(uint sheet, uint column, uint row, Number value) {
    ${store}
}

// Every step waits for four of these in turn, and a root and a quotient would take three times as long.
Number inverse_root(Number square) {
    Number rough = np_rsqrt(square);
    return rough == Number(0) ? rough : fma(rough * Number(0.5), fma(-square * rough, rough, Number(1)), rough);
}

void main() {
    uint sheet = GROUP / GROUPS_PER_MATRIX, part = GROUP % GROUPS_PER_MATRIX;
    if (sheet >= MATRICES) return;
    bool is_top = gl_LocalInvocationID.x < TOP;
    uint row = gl_LocalInvocationID.x + (is_top ? 0u : part * (THREADS - TOP));
    bool stores = row < HEIGHT && (!is_top || part == 0u);
    [[unroll]] for (uint j = 0u; j < FOURS; j++) own[j] = load(sheet, min(row, HEIGHT - 1u), j);

    [[dont_unroll]] for (uint four = 0u; four < FOURS; four++) {
        uint depth = row - 4u * four;
        if (depth < 4u) corner[depth] = own[0];
        barrier();
        // The invocation's row goes along as a fifth row of the corner.
        Vector rows[5] = {corner[0], corner[1], corner[2], corner[3], own[0]};
        Number square = Number(1);
        [[unroll]] for (uint k = 0u; k < 4u; k++) {
            if (depth == k) square = rows[k][k];
            Number scale = inverse_root(rows[k][k]);
            [[unroll]] for (uint i = k + 1u; i < 5u; i++) {
                rows[i][k] *= scale;
                [[unroll]] for (uint j = k + 1u; j <= min(i, 3u); j++) rows[i][j] = fma(-rows[i][k], rows[j][k], rows[i][j]);
            }
        }
        Vector known = rows[4];
        if (is_top && depth < TOP) columns[depth] = known;
        barrier();
        Number root = np_sqrt(square);
        [[unroll]] for (uint k = 0u; k < 4u; k++) {
            uint column = 4u * four + k;
            Number value = row > column ? known[k] : (row == column ? root : Number(0));
            if (stores && (WIDTH % 4u == 0u || column < WIDTH)) store(sheet, column, row, value);
        }
#define FACTORS(row) columns[row]
        ELIMINATE(known, four, FACTORS)
    }
}
