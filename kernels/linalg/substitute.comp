#version 450
// Forward substitution: the x for which a @ x is b, for a lower triangle `a` of order WIDTH.
//
// Work     An invocation holds a run of eight unknowns of one right side. In each step, those of one run solve
//          for theirs, and those of later runs subtract them. That keeps the chain of waits short.
// Slots    shared    the `triangle` in vectors, and the unknowns that were `found`, in two sets that take turns
//          load_triangle, load, store
// Assumes  What lies above the diagonal, or past WIDTH, may be anything.
${preamble}

const uint MATRICES = ${matrices}, WIDTH = ${width}, RUNS = (WIDTH + 7u) / 8u, FOURS = 2u * RUNS;
const uint SIDES = ${sides}, GROUP_SIDES = ${group_sides}, GROUPS_PER_MATRIX = (SIDES - 1u) / GROUP_SIDES + 1u;
const uint THREADS = RUNS * GROUP_SIDES;
const bool IS_UNIT = ${is_unit} == 1;
layout(local_size_x = THREADS) in;

#define Number ${type}
#define Vector ${vector}
${shared}

// Four neighbours in a row of `a`, and in a right side. The argument `four` counts in fours.
Vector triangle_at(uint sheet, uint line, uint four) {
    ${load_triangle}
}

Vector load(uint sheet, uint line, uint four) {
    ${load}
}

void store(uint sheet, uint row, uint column, Number value) {
    ${store}
}

#define EACH(i) [[unroll]] for (uint i = 0u; i < 8u; i++)
#define AT(pair, i) pair[(i) / 4u][(i) % 4u]

void main() {
    uint sheet = GROUP / GROUPS_PER_MATRIX, run = gl_LocalInvocationID.x / GROUP_SIDES;
    uint place = gl_LocalInvocationID.x % GROUP_SIDES, side = GROUP % GROUPS_PER_MATRIX * GROUP_SIDES + place;
    if (sheet >= MATRICES) return;
    Vector own[2];
    [[unroll]] for (uint j = 0u; j < 2u; j++) own[j] = load(sheet, min(side, SIDES - 1u), 2u * run + j);
    [[unroll]] for (uint first = 0u; first < 8u * RUNS * FOURS; first += THREADS) {
        uint item = first + gl_LocalInvocationID.x, row = item / FOURS;
        Vector factors = triangle_at(sheet, min(row, WIDTH - 1u), item % FOURS);
        if (row < 8u * RUNS) triangle[row][item % FOURS] = factors;
    }
    barrier();

    [[dont_unroll]] for (uint step = 0u; step < RUNS; step++) {
        // Loaded before they are needed, while an earlier run solves.
        Vector factors[8][2];
        EACH(i) [[unroll]] for (uint j = 0u; j < 2u; j++) factors[i][j] = triangle[8u * run + i][2u * step + j];
        if (run == step) {
            EACH(i) {
                EACH(j) if (j < i) AT(own, i) = fma(-AT(own, j), AT(factors[i], j), AT(own, i));
                if (!IS_UNIT) AT(own, i) = np_divide(AT(own, i), AT(factors[i], i));
            }
            [[unroll]] for (uint j = 0u; j < 2u; j++) found[step % 2u][j][place] = own[j];
        }
        barrier();
        if (run > step) {
            Vector known[2] = {found[step % 2u][0][place], found[step % 2u][1][place]};
            EACH(j) EACH(i) AT(own, i) = fma(-AT(known, j), AT(factors[i], j), AT(own, i));
        }
    }
    EACH(i) if (side < SIDES && 8u * run + i < WIDTH) store(sheet, 8u * run + i, side, AT(own, i));
}
