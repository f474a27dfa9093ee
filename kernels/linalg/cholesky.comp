#version 450
// The first WIDTH columns of Cholesky's factor, from those of the matrix. Both are stored transposed.
//
// Work     An invocation holds HELD blocks of 4 x 4, all in one strip of four columns. In each step, one strip
//          is finished, and the later ones subtract it. All rows need the TOP blocks, so each workgroup factors
//          those again, and has BLOCKS - TOP of its own below them.
// Slots    shared    the diagonal block that is the next `corner`, and the `finished` strip
//          load, store
// Assumes  What lies above the diagonal, or past WIDTH, may be anything.
${preamble}

const uint MATRICES = ${matrices}, WIDTH = ${width}, HEIGHT = ${height}, GROUPS_PER_MATRIX = ${groups_per_matrix};
const uint TOP = (WIDTH + 3u) / 4u, PER_STRIP = ${per_strip}, HELD = ${held}, BLOCKS = HELD * PER_STRIP;
layout(local_size_x = TOP * PER_STRIP) in;

#define Number ${type}
#define Vector ${vector}
${shared}

// Four neighbours in a row. The argument `four` counts in fours.
Vector load(uint sheet, uint line, uint four) {
    ${load}
}

void store(uint sheet, uint column, uint row, Number value) {
    ${store}
}

// Every step waits for four of these in turn, and a root and a quotient would take three times as long.
Number inverse_root(Number square) {
    Number rough = np_rsqrt(square);
    return rough == Number(0) ? rough : fma(rough * Number(0.5), fma(-square * rough, rough, Number(1)), rough);
}

#define EACH(i) [[unroll]] for (uint i = 0u; i < 4u; i++)
#define EACH_HELD [[unroll]] for (uint h = 0u; h < HELD; h++)
#define BLOCK (h * PER_STRIP + place)
#define ROW(i) (4u * (BLOCK < TOP ? BLOCK : BLOCK + part * (BLOCKS - TOP)) + (i))

void main() {
    uint sheet = GROUP / GROUPS_PER_MATRIX, part = GROUP % GROUPS_PER_MATRIX;
    uint strip = gl_LocalInvocationID.x / PER_STRIP, place = gl_LocalInvocationID.x % PER_STRIP;
    if (sheet >= MATRICES) return;
    // [block][row][column]
    Vector own[HELD][4], squares = Vector(1);
    EACH_HELD EACH(i) own[h][i] = load(sheet, min(ROW(i), HEIGHT - 1u), strip);

    [[dont_unroll]] for (uint step = 0u; step < TOP; step++) {
        EACH_HELD if (strip == step && BLOCK == step) EACH(i) corner[i] = own[h][i];
        barrier();
        if (strip == step) {
            Vector top[4] = {corner[0], corner[1], corner[2], corner[3]};
            EACH(k) {
                Number scale = inverse_root(squares[k] = top[k][k]);
                EACH(i) if (i > k) top[i][k] *= scale;
                EACH(i) EACH(j) if (j > k && j <= i) top[i][j] = fma(-top[i][k], top[j][k], top[i][j]);
                EACH_HELD EACH(i) {
                    own[h][i][k] *= scale;
                    EACH(j) if (j > k) own[h][i][j] = fma(-own[h][i][k], top[j][k], own[h][i][j]);
                }
            }
            EACH_HELD EACH(i) finished[i][BLOCK] = own[h][i];
        }
        barrier();
        if (strip > step) {
            Vector right[4] = {finished[0][strip], finished[1][strip], finished[2][strip], finished[3][strip]};
            EACH_HELD EACH(i) {
                Vector left = finished[i][BLOCK];
                EACH(k) EACH(j) own[h][i][j] = fma(-left[k], right[j][k], own[h][i][j]);
            }
        }
    }
    EACH(j) {
        uint column = 4u * strip + j;
        Number root = np_sqrt(squares[j]);
        EACH_HELD EACH(i) {
            Number value = ROW(i) > column ? own[h][i][j] : (ROW(i) == column ? root : Number(0));
            if (column < WIDTH && ROW(i) < HEIGHT && (BLOCK >= TOP || part == 0u)) store(sheet, column, ROW(i), value);
        }
    }
}
