// What the products on VK_KHR_cooperative_matrix share: the slices in shared memory, and the totals.
//
// One subgroup takes each part of the tile, and holds it as fragments. finishing.glsl follows this file.
const uint FRAGMENT_M = ${fragment_m}, FRAGMENT_N = ${fragment_n}, FRAGMENT_K = ${fragment_k};
const uint FRAGMENTS_M = PART_M / FRAGMENT_M, FRAGMENTS_N = PART_N / FRAGMENT_N;
const uint SUBGROUP = ${subgroup}, SUBGROUPS = TILE_M / PART_M * (TILE_N / PART_N), THREADS = SUBGROUPS * SUBGROUP;
layout(local_size_x = THREADS) in;
#define THREAD (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)

#define Totals coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor, COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

// A slice is STAGED_K 16-bit floats deep. It keeps the order that it has in memory: runs of vectors, each with
// a spare to stagger the banks.
const uint STAGED_K = ${staged_k};
const uint RUN_A = (A_ALONG_DEPTH == 1 ? STAGED_K : TILE_M) / 8u, VECTORS_A = TILE_M * STAGED_K / 8u;
const uint RUN_B = (B_ALONG_DEPTH == 1 ? STAGED_K : TILE_N) / 8u, VECTORS_B = TILE_N * STAGED_K / 8u;
const uint START_B = ${slice_a};
// Results leave in strips of one fragment's height.
const uint STRIP_N = ${strip_n}, STRIP_RUN = ${strip_run}, STRIP_SIZE = ${strip_size};
${shared}

// The invocations take turns at the vectors of a slice, which wait in registers for their place in `staging`.
#define EACH_VECTOR(VECTORS) \
    [[unroll]] for (uint turn = 0u; turn < (VECTORS + THREADS - 1u) / THREADS; turn++) \
        if (VECTORS % THREADS == 0u || VECTOR < VECTORS)
#define VECTOR (turn * THREADS + THREAD)
// Eight invocations store at once. If they fill two runs, then runs four apart lie in different banks.
#define STAGGERED(run) ((run) / 8u * 8u + (run) % 8u / 2u + (run) % 2u * 4u)
#define RUN_OF(RUN) (THREADS % RUN != 0u ? VECTOR / RUN \
    : turn * THREADS / RUN + (RUN == 4u && THREADS % 32u == 0u ? STAGGERED(THREAD / RUN) : THREAD / RUN))
#define WITHIN(RUN) (THREADS % RUN != 0u ? VECTOR % RUN : THREAD % RUN)
uvec4 fetched_a[(VECTORS_A + THREADS - 1u) / THREADS], fetched_b[(VECTORS_B + THREADS - 1u) / THREADS];

#define PLACE(line, depth, RUN, ALONG_DEPTH) \
    (ALONG_DEPTH == 1 ? (line) * (RUN + 1u) + (depth) / 8u : (depth) * (RUN + 1u) + (line) / 8u)

Totals totals[FRAGMENTS_M][FRAGMENTS_N];
uint part_row, part_column;

#define EACH_FRAGMENT \
    [[unroll]] for (uint i = 0u; i < FRAGMENTS_M; i++) [[unroll]] for (uint j = 0u; j < FRAGMENTS_N; j++)

void start() {
    part_row = gl_SubgroupID % (TILE_M / PART_M) * PART_M;
    part_column = gl_SubgroupID / (TILE_M / PART_M) * PART_N;
    EACH_FRAGMENT totals[i][j] = Totals(0.0);
}

// Adds the product of the staged slices, whose elements are of type T.
#define MULTIPLY(T) [[unroll]] for (uint k = 0u; k < STAGED_K; k += FRAGMENT_K) { \
    coopmat<T, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA> a[FRAGMENTS_M]; \
    [[unroll]] for (uint i = 0u; i < FRAGMENTS_M; i++) { \
        uint place = PLACE(part_row + i * FRAGMENT_M, k, RUN_A, A_ALONG_DEPTH); \
        coopMatLoad(a[i], staging, place, RUN_A + 1u, A_ALONG_DEPTH == 1 ? ROW_MAJOR : COLUMN_MAJOR); \
    } \
    [[unroll]] for (uint j = 0u; j < FRAGMENTS_N; j++) { \
        coopmat<T, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB> b; \
        uint place = START_B + PLACE(part_column + j * FRAGMENT_N, k, RUN_B, B_ALONG_DEPTH); \
        coopMatLoad(b, staging, place, RUN_B + 1u, B_ALONG_DEPTH == 1 ? COLUMN_MAJOR : ROW_MAJOR); \
        [[unroll]] for (uint i = 0u; i < FRAGMENTS_M; i++) totals[i][j] = coopMatMulAdd(a[i], b, totals[i][j]); \
    } }
