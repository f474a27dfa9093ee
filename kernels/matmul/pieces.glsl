// Stages float32 operands as bfloat16 pieces, STAGED_K / 2 of the depth at a time; see fragments.glsl.
// An element's two pieces are neighbours along the depth.
// The kernel defines FLOAT_SLICES, and FLOAT_SLICE(n), the slice that comes n-th.

// Four neighbours in memory, with fused views; zeros past the depth. The argument along them counts in fours.
uvec4 load_floats_a(uint line, uint depth) {
    ${load_a}
}

uvec4 load_floats_b(uint line, uint depth) {
    ${load_b}
}

// Where neighbours differ in their line, four of them fill half a vector in each of two runs.
#define DEPTH_OF(RUN) (turn * THREADS / (2u * RUN) + THREAD / (2u * RUN))
#define QUAD_OF(RUN) (THREAD % (2u * RUN))
#define LOAD_FLOATS(load, first_line, RUN, ALONG_DEPTH) (ALONG_DEPTH == 1 \
    ? load(first_line + RUN_OF(RUN), slice * RUN + THREAD % RUN) \
    : load(first_line / 4u + QUAD_OF(RUN), slice * (STAGED_K / 2u) + DEPTH_OF(RUN)))

void fetch_floats(uint slice) {
    EACH_VECTOR(VECTORS_A) fetched_a[turn] = LOAD_FLOATS(load_floats_a, first_row, RUN_A, A_ALONG_DEPTH);
    EACH_VECTOR(VECTORS_B) fetched_b[turn] = LOAD_FLOATS(load_floats_b, first_column, RUN_B, B_ALONG_DEPTH);
}

uvec4 firsts, seconds;

void cut(uvec4 bits, const bool is_left) {
    [[unroll]] for (uint i = 0u; i < 4u; i++) {
        uvec2 pieces = np_pieces(uintBitsToFloat(bits[i]), is_left);
        firsts[i] = pieces.x;
        seconds[i] = pieces.y;
    }
}

// The upper halves of two words.
#define JOINED(low, high) bitfieldInsert((high), (low) >> 16, 0, 16)
#define SHARE_ACROSS(start, RUN) { \
        uint place = start + 2u * DEPTH_OF(RUN) * (RUN + 1u) + QUAD_OF(RUN) / 2u, word = THREAD % 2u * 2u; \
        staging[place][word] = JOINED(firsts.x, firsts.y); \
        staging[place][word + 1u] = JOINED(firsts.z, firsts.w); \
        staging[place + RUN + 1u][word] = JOINED(seconds.x, seconds.y); \
        staging[place + RUN + 1u][word + 1u] = JOINED(seconds.z, seconds.w); }
#define SHARE_PIECES(fetched, is_left, start, VECTORS, RUN, ALONG_DEPTH) EACH_VECTOR(VECTORS) { \
    cut(fetched[turn], is_left); \
    if (ALONG_DEPTH == 1) staging[start + RUN_OF(RUN) * (RUN + 1u) + THREAD % RUN] = JOINED(firsts, seconds); \
    else SHARE_ACROSS(start, RUN) }

void share_pieces() {
    SHARE_PIECES(fetched_a, true, 0u, VECTORS_A, RUN_A, A_ALONG_DEPTH)
    SHARE_PIECES(fetched_b, false, START_B, VECTORS_B, RUN_B, B_ALONG_DEPTH)
}

void multiply_pieces() {
    fetch_floats(FLOAT_SLICE(0u));
    // The left pieces are halved.
    EACH_FRAGMENT totals[i][j] = totals[i][j] * 0.5;
    [[dont_unroll]] for (uint n = 1u; n <= FLOAT_SLICES; n++) {
        uint next = FLOAT_SLICE(min(n, FLOAT_SLICES - 1u));
        barrier();
        share_pieces();
        barrier();
        if (FLOAT_SLICES > 1u) fetch_floats(next);
        MULTIPLY(bfloat16_t)
    }
    EACH_FRAGMENT totals[i][j] = totals[i][j] * 2.0;
}
