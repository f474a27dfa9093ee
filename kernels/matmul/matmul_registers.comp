#version 450
// Matrix product from register tiles: runs on any device, for any dtype.
//
// Work     One workgroup per tile, one invocation per part. Slices of both operands pass through two sets
//          of shared memory, so the next slice loads while this one is multiplied. An invocation's
//          part is spread over the tile in 4 x 4 blocks, which keeps shared reads free of bank conflicts.
// Slots    shared           slices_a and slices_b, as [set][depth][plane][line / 4]
//          load_a, load_b   four neighbours in memory, with fused views; zeros past the depth
//          store            finishes four neighbours in a row, with the fused epilogue
// Assumes  All tile sizes are multiples of 4.
${preamble}

${tiles}
#define Vector ${vector}
const uint THREADS_M = TILE_M / PART_M, THREADS_N = TILE_N / PART_N, THREADS = THREADS_M * THREADS_N;
layout(local_size_x = THREADS) in;

${shared}

// Shared memory serves neighbours together if each reads 16 bytes, so wider vectors lie in two planes.
#if ${planes} == 1
#define GET(planes, place) planes[0][place]
#define PUT(planes, place, vector) planes[0][place] = vector
#else
#define GET(planes, place) Vector(planes[0][place], planes[1][place])
#define PUT(planes, place, vector) planes[0][place] = vector.xy, planes[1][place] = vector.zw
#endif
const uint PER_PLANE = 4u / ${planes}u;

// The argument along the four neighbours counts in fours.
Vector load_a(uint line, uint depth) {
    ${load_a}
}

Vector load_b(uint line, uint depth) {
    ${load_b}
}

void store(uint row, uint column, Vector totals) {
    ${store}
}

#if ${is_float}
#define MULTIPLY_ADD(a, b, c) fma(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) (a * b + c)
#endif

// The invocations take turns at the vectors of a slice, which has LINES lines.
#define TURNS(LINES) ((LINES * TILE_K / 4u + THREADS - 1u) / THREADS)
#define EACH_VECTOR(LINES) \
    [[unroll]] for (uint turn = 0u; turn < TURNS(LINES); turn++) \
        if (LINES * TILE_K / 4u % THREADS == 0u || VECTOR < LINES * TILE_K / 4u)
#define VECTOR (turn * THREADS + gl_LocalInvocationID.x)

#define FETCH(fetched, load, first_line, LINES, ALONG_DEPTH) EACH_VECTOR(LINES) { \
    fetched[turn] = ALONG_DEPTH == 1 \
        ? load(first_line + VECTOR / (TILE_K / 4u), slice * (TILE_K / 4u) + VECTOR % (TILE_K / 4u)) \
        : load(first_line / 4u + VECTOR % (LINES / 4u), slice * TILE_K + VECTOR / (LINES / 4u)); }

#define SHARE(fetched, slices, LINES, ALONG_DEPTH) EACH_VECTOR(LINES) { \
    if (ALONG_DEPTH == 1) { \
        uint line = VECTOR / (TILE_K / 4u), depth = VECTOR % (TILE_K / 4u) * 4u; \
        [[unroll]] for (uint i = 0u; i < 4u; i++) \
            slices[set][depth + i][line % 4u / PER_PLANE][line / 4u][line % PER_PLANE] = fetched[turn][i]; \
    } else { \
        PUT(slices[set][VECTOR / (LINES / 4u)], VECTOR % (LINES / 4u), fetched[turn]); \
    } }

Vector fetched_a[TURNS(TILE_M)], fetched_b[TURNS(TILE_N)];

void fetch(uint slice) {
    FETCH(fetched_a, load_a, first_row, TILE_M, A_ALONG_DEPTH)
    FETCH(fetched_b, load_b, first_column, TILE_N, B_ALONG_DEPTH)
}

void share(uint set) {
    SHARE(fetched_a, slices_a, TILE_M, A_ALONG_DEPTH)
    SHARE(fetched_b, slices_b, TILE_N, B_ALONG_DEPTH)
}

void main() {
    if (!find_tile()) return;
    // 32 neighbouring invocations form 4 rows of 8, which read the fewest distinct vectors.
    uint thread = gl_LocalInvocationID.x;
    uint x = thread % 8u + thread / 32u % (THREADS_N / 8u) * 8u;
    uint y = thread / 8u % 4u + thread / (THREADS_N * 4u) * 4u;

    Vector totals[PART_M][PART_N / 4u];
    [[unroll]] for (uint i = 0u; i < PART_M; i++) {
        [[unroll]] for (uint j = 0u; j < PART_N / 4u; j++) totals[i][j] = Vector(0);
    }

    fetch(0u);
    share(0u);
    barrier();
    [[dont_unroll]] for (uint slice = 0u; slice < TILES_K; slice++) {
        uint set = slice % 2u;
        fetch(min(slice + 1u, TILES_K - 1u));
        [[unroll]] for (uint k = 0u; k < TILE_K; k++) {
            Vector a[PART_M / 4u], b[PART_N / 4u];
            [[unroll]] for (uint i = 0u; i < PART_M / 4u; i++) a[i] = GET(slices_a[set][k], i * THREADS_M + y);
            [[unroll]] for (uint j = 0u; j < PART_N / 4u; j++) b[j] = GET(slices_b[set][k], j * THREADS_N + x);
            // Rows go back and forth, so that each step shares an operand with the last, which a core can keep.
            [[unroll]] for (uint i = 0u; i < PART_M; i++) {
                [[unroll]] for (uint turn = 0u; turn < PART_N; turn++) {
                    uint j = i % 2u == 0u ? turn : PART_N - 1u - turn;
                    totals[i][j / 4u][j % 4u] = MULTIPLY_ADD(a[i / 4u][i % 4u], b[j / 4u][j % 4u], totals[i][j / 4u][j % 4u]);
                }
            }
        }
        share(1u - set);
        barrier();
    }

    [[unroll]] for (uint i = 0u; i < PART_M; i++) {
        [[unroll]] for (uint j = 0u; j < PART_N / 4u; j++) {
            uint row = first_row + (i / 4u * THREADS_M + y) * 4u + i % 4u;
            store(row, first_column / 4u + j * THREADS_N + x, totals[i][j]);
        }
    }
}
