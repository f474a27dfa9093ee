// Multiplies 16-bit operands, STAGED_K of the depth at a time; see fragments.glsl.
// The kernel defines HALF_SLICES, a multiple of ROUND, and HALF_SLICE(n), the slice that comes n-th.
// It may change the totals in BEFORE_SLICE(n).

// Eight neighbours in memory, with fused views; zeros past the depth. The argument along them counts in eights.
uvec4 load_a(uint line, uint depth) {
    ${load_a}
}

uvec4 load_b(uint line, uint depth) {
    ${load_b}
}

#define LOAD(load, first_line, RUN, ALONG_DEPTH) (ALONG_DEPTH == 1 \
    ? load(first_line + RUN_OF(RUN), slice * RUN + WITHIN(RUN)) \
    : load(first_line / 8u + WITHIN(RUN), slice * STAGED_K + RUN_OF(RUN)))

void fetch(uint slice) {
    EACH_VECTOR(VECTORS_A) fetched_a[turn] = LOAD(load_a, first_row, RUN_A, A_ALONG_DEPTH);
    EACH_VECTOR(VECTORS_B) fetched_b[turn] = LOAD(load_b, first_column, RUN_B, B_ALONG_DEPTH);
}

void share() {
    EACH_VECTOR(VECTORS_A) staging[RUN_OF(RUN_A) * (RUN_A + 1u) + WITHIN(RUN_A)] = fetched_a[turn];
    EACH_VECTOR(VECTORS_B) staging[START_B + RUN_OF(RUN_B) * (RUN_B + 1u) + WITHIN(RUN_B)] = fetched_b[turn];
}

// Several slices a round overlap a little better, which is worth the longer code in a deep product.
const uint ROUND = TILES_K >= 32u && TILES_K % ${round}u == 0u ? ${round}u : 1u;

// The first slice must have been fetched. The next one loads while this one is multiplied. There is room for
// one slice only: a second would cost the core a resident workgroup.
void multiply_halves() {
    [[dont_unroll]] for (uint first = 0u; first < HALF_SLICES; first += ROUND) {
        [[unroll]] for (uint n = 1u; n <= ROUND; n++) {
            // Loading the last slice twice is quicker than a branch.
            uint next = HALF_SLICE(min(first + n, HALF_SLICES - 1u));
            barrier();
            share();
            barrier();
            if (TILES_K > 1u) fetch(next);
            BEFORE_SLICE(first + n - 1u)
            MULTIPLY(${half})
        }
    }
}
