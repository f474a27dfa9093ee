// Stores the totals of fragments.glsl. A fragment's elements have unknown coordinates, so they leave through
// shared memory, a strip at a time.
//
// `store` finishes WIDTH neighbours in a row, with the fused epilogue: eight or four, or one where rows are
// not aligned, so that neighbouring invocations store together. An invocation takes TOGETHER such chunks at once.
const uint WIDTH = ${width}, TOGETHER = ${together};
const uint STRIPS_N = PART_N / STRIP_N, STRIPS = FRAGMENTS_M * STRIPS_N, PER_STRIP = STRIP_N / FRAGMENT_N;
const uint PER_ROW = STRIP_N / WIDTH, CHUNKS = FRAGMENT_M * PER_ROW;

// A core holds too few invocations to hide a wait for memory in every strip. So where the epilogue reads large
// arrays, as a residual connection does, EARLY vectors of each chunk are loaded for several strips at once.
#define EARLY ${early}
const uint EARLY_STRIPS = ${early_strips};
#define Early uvec4[max(EARLY, 1)]

Early load_early(uint row, uint column) {
    Early early;
    ${load_early}
    return early;
}

void store(uint row, uint column, vec4 low, vec4 high, Early early) {
    ${store}
}

#define ROW_OF(strip, chunk) (first_row + part_row + (strip) / STRIPS_N * FRAGMENT_M + (chunk) / PER_ROW)
#define COLUMN_OF(strip, chunk) ((first_column + part_column + (strip) % STRIPS_N * STRIP_N) / WIDTH + (chunk) % PER_ROW)
#define EACH_TURN [[unroll]] for (uint turn = 0u; turn < TOGETHER; turn++)

void finish() {
    uint own = gl_SubgroupID * STRIP_SIZE;
    Early early[EARLY_STRIPS][TOGETHER];
    // The loop stays rolled, so that the epilogue is compiled once; the tests keep `totals` in registers.
    [[dont_unroll]] for (uint strip = 0u; strip < STRIPS; strip++) {
#if EARLY > 0
        [[dont_flatten]] if (strip % EARLY_STRIPS == 0u) {
            [[unroll]] for (uint later = 0u; later < EARLY_STRIPS; later++) EACH_TURN {
                uint chunk = turn * SUBGROUP + gl_SubgroupInvocationID;
                early[later][turn] = load_early(ROW_OF(strip + later, chunk), COLUMN_OF(strip + later, chunk));
            }
        } else {
            [[unroll]] for (uint later = 1u; later < EARLY_STRIPS; later++) early[later - 1u] = early[later];
        }
#endif
        [[unroll]] for (uint i = 0u; i < STRIPS; i++) {
            if (i != strip) continue;
            [[unroll]] for (uint j = 0u; j < PER_STRIP; j++) {
                Totals fragment = totals[i / STRIPS_N][i % STRIPS_N * PER_STRIP + j];
                coopMatStore(fragment, staging, own + j * FRAGMENT_N / 4u, STRIP_RUN, ROW_MAJOR);
            }
        }
        subgroupBarrier();
        [[dont_unroll]] for (uint first = 0u; first < CHUNKS; first += TOGETHER * SUBGROUP) EACH_TURN {
            uint chunk = first + turn * SUBGROUP + gl_SubgroupInvocationID, column = chunk % PER_ROW;
            if (CHUNKS % (TOGETHER * SUBGROUP) != 0u && chunk >= CHUNKS) continue;
            uint place = own + chunk / PER_ROW * STRIP_RUN + column * WIDTH / 4u;
            // Of eight neighbours, four read their second vector first, so that they all meet different banks.
            uint swap = WIDTH == 8u ? chunk / 4u % 2u : 0u;
            uvec4 one = staging[place + swap], other = staging[place + 1u - swap];
            uvec4 low = WIDTH == 1u ? uvec4(staging[place][column % 4u]) : swap == 0u ? one : other;
            uvec4 high = swap == 0u ? other : one;
            store(ROW_OF(strip, chunk), COLUMN_OF(strip, chunk), uintBitsToFloat(low), uintBitsToFloat(high), early[0][turn]);
        }
        subgroupBarrier();
    }
}
