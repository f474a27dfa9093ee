#version 450
// Flash attention and its gradients on VK_KHR_cooperative_matrix.
//
// Work     One workgroup per block; see attention.glsl. Each subgroup holds one fragment's height of its
//          rows. A fragment's elements have unknown coordinates, so the scores pass through the subgroup's
//          own sheets of shared memory, where LANES invocations share each row.
// Slots    functions   load_own*, load_other*: eight neighbours in a row; store*: four
//          shared      `staging`, for a turn's two arrays, and SETS `sheets` for each subgroup
// Assumes  Full subgroups of SUBGROUP invocations, a multiple of FRAGMENT_M.
${extensions}
#extension GL_KHR_shader_subgroup_shuffle : require
${preamble}

${attention}
${functions}
const uint FRAGMENT_M = ${fragment_m}, FRAGMENT_N = ${fragment_n}, FRAGMENT_K = ${fragment_k};
const uint SUBGROUP = ${subgroup}, LANES = SUBGROUP / FRAGMENT_M, SETS = MODE == FORWARD ? 1u : 2u;
#define Left coopmat<${half}, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define Right coopmat<${half}, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define Totals coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor, COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

// Rows of vectors, each with a spare to stagger the banks. The own rows pass through `staging` at the start.
const uint CHUNKS = WIDTH / 8u, RUN = ${run}, SECOND = OTHER * RUN;
const uint SHEET_RUN = ${sheet_run}, SHEET = FRAGMENT_M * SHEET_RUN;
${shared}

#define STAGE(load, start, first_row, rows) EACH(round, ((rows) * CHUNKS + THREADS - 1u) / THREADS) { \
    uint vector = round * THREADS + gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID; \
    if ((rows) * CHUNKS % THREADS == 0u || vector < (rows) * CHUNKS) \
        staging[start + vector + vector / CHUNKS] = load((first_row) + vector / CHUNKS, vector % CHUNKS); }

#define HOLD(load, held) STAGE(load, 0u, block * OWN, OWN) barrier(); \
    EACH(k, WIDTH / FRAGMENT_K) \
        coopMatLoad(held[k], staging, gl_SubgroupID * FRAGMENT_M * RUN + k * FRAGMENT_K / 8u, RUN, ROW_MAJOR); \
    barrier();

// sheet = held x the transpose of the rows staged at `start`
#define COMPARE(sheet, held, start) for (uint j = 0u; j < OTHER / FRAGMENT_N; j++) { \
    Totals products = Totals(0.0); \
    EACH(k, WIDTH / FRAGMENT_K) { \
        Right other; \
        coopMatLoad(other, staging, start + j * FRAGMENT_N * RUN + k * FRAGMENT_K / 8u, RUN, COLUMN_MAJOR); \
        products = coopMatMulAdd(held[k], other, products); } \
    coopMatStore(products, sheets, sheet + j * FRAGMENT_N / 4u, SHEET_RUN, ROW_MAJOR); }

// totals += sheet, now holding halves, x the rows staged at `start`
#define MIX(totals, sheet, start) for (uint k = 0u; k < OTHER / FRAGMENT_K; k++) { \
    Left weights; \
    coopMatLoad(weights, sheets, sheet + k * FRAGMENT_K / 8u, SHEET_RUN, ROW_MAJOR); \
    EACH(j, WIDTH / FRAGMENT_N) { \
        Right other; \
        coopMatLoad(other, staging, start + k * FRAGMENT_K * RUN + j * FRAGMENT_N / 8u, RUN, ROW_MAJOR); \
        totals[j] = coopMatMulAdd(weights, other, totals[j]); } }

// An invocation takes HELD neighbouring scores of its row.
const uint HELD = OTHER / LANES;
#define READ(sheet, numbers) EACH(n, HELD / 4u) { \
    vec4 four = uintBitsToFloat(sheets[sheet + row * SHEET_RUN + lane * HELD / 4u + n]); \
    EACH(m, 4u) numbers[n * 4u + m] = four[m]; }
#define WRITE_HALVES(sheet, numbers) EACH(n, HELD / 8u) { \
    uvec4 eight; \
    EACH(m, 4u) eight[m] = ${pack}(vec2(numbers[n * 8u + m * 2u], numbers[n * 8u + m * 2u + 1u])); \
    sheets[sheet + row * SHEET_RUN + lane * HELD / 8u + n] = eight; }
#define EACH_CHUNK for (uint chunk = lane; chunk < FRAGMENT_N / 4u; chunk += LANES)
#define FINISH(store, totals, factor) [[dont_unroll]] for (uint j = 0u; j < WIDTH / FRAGMENT_N; j++) { \
    EACH(n, WIDTH / FRAGMENT_N) if (n == j) coopMatStore(totals[n], sheets, sheet0, SHEET_RUN, ROW_MAJOR); \
    subgroupBarrier(); \
    EACH_CHUNK store(block * OWN + i, j * FRAGMENT_N / 4u + chunk, \
                     uintBitsToFloat(sheets[sheet0 + row * SHEET_RUN + chunk]) * (factor)); \
    subgroupBarrier(); }

void main() {
    if (!find_block()) return;
    uint row = gl_SubgroupInvocationID % FRAGMENT_M, lane = gl_SubgroupInvocationID / FRAGMENT_M;
    uint i = gl_SubgroupID * FRAGMENT_M + row, sheet0 = gl_SubgroupID * SETS * SHEET, sheet1 = sheet0 + SHEET;
    Left own0[WIDTH / FRAGMENT_K], own1[WIDTH / FRAGMENT_K];
    Totals result0[WIDTH / FRAGMENT_N], result1[WIDTH / FRAGMENT_N];
    EACH(j, WIDTH / FRAGMENT_N) result0[j] = result1[j] = Totals(0.0);
    float peak = NO_PEAK, total = 0.0;
    HOLD(load_own0, own0)
#if MODE != FORWARD
    HOLD(load_own1, own1)
#endif

    [[dont_unroll]] for (uint turn = first_turn; turn < end_turn; turn++) {
        if (!MATTERS(turn)) continue;
        STAGE(load_other0, 0u, turn * OTHER, OTHER)
        STAGE(load_other1, SECOND, turn * OTHER, OTHER)
        barrier();
        COMPARE(sheet0, own0, 0u)
#if MODE != FORWARD
        COMPARE(sheet1, own1, SECOND)
#endif
        subgroupBarrier();
        float scores[HELD];
        READ(sheet0, scores)
#if CAPPED
        float tanhs[HELD];
        EACH(n, HELD) scores[n] = tanhs[n] = capped(turn, i, lane * HELD + n, scores[n]);
#endif
        bool is_plain = IS_PLAIN(turn);
        if (is_plain) EACH(n, HELD) scores[n] *= scale;
        else EACH(n, HELD) scores[n] = modified_score(turn, i, lane * HELD + n, scores[n]);

#if MODE == FORWARD
        float found = peak;
        EACH(n, HELD) found = max(found, scores[n]);
        for (uint step = FRAGMENT_M; step < SUBGROUP; step *= 2u) found = max(found, subgroupShuffleXor(found, step));
        float shrink = below_peak(peak, found);
        peak = found;
        total *= shrink;
        EACH(n, HELD) total += scores[n] = below_peak(scores[n], peak);
#if DROPS
        EACH(n, HELD) scores[n] = dropped(turn, i, lane * HELD + n, scores[n]);
#endif
        subgroupBarrier();
        WRITE_HALVES(sheet0, scores)
        // The halves free the second half of each row, which carries the row's factor into a fragment.
        EACH_CHUNK sheets[sheet0 + row * SHEET_RUN + OTHER / 8u + chunk] = uvec4(floatBitsToUint(FOR_VALUES(shrink)));
        subgroupBarrier();
        Totals factors;
        coopMatLoad(factors, sheets, sheet0 + OTHER / 8u, SHEET_RUN, ROW_MAJOR);
        EACH(j, WIDTH / FRAGMENT_N) result0[j] = result0[j] * factors;
        MIX(result0, sheet0, SECOND)
#else
        float slopes[HELD];
        READ(sheet1, slopes)
        EACH(n, HELD) {
            uint j = lane * HELD + n;
            vec2 both = backward(turn, i, j, scores[n], slopes[n]);
            scores[n] = both.x;
            slopes[n] = is_plain || is_kept(QUERY(turn, i, j), KEY(turn, i, j)) ? both.y : 0.0;
#if CAPPED
            slopes[n] = slope_before_cap(turn, i, j, tanhs[n], slopes[n]);
#endif
        }
        subgroupBarrier();
        WRITE_HALVES(sheet0, scores)
        WRITE_HALVES(sheet1, slopes)
        subgroupBarrier();
        MIX(result0, sheet1, 0u)
#if MODE == KEYS
        MIX(result1, sheet0, SECOND)
#endif
#endif
        barrier();
    }

#if MODE == FORWARD
    for (uint step = FRAGMENT_M; step < SUBGROUP; step *= 2u) total += subgroupShuffleXor(total, step);
    if (lane == 0u) save(block * OWN + i, peak, total);
    FINISH(store0, result0, DIVIDES ? 1.0 / DIVISOR(block * OWN + i, total) : 1.0)
#else
    FINISH(store0, result0, SLOPE_SCALE)
#endif
#if MODE == KEYS
    FINISH(store1, result1, 1.0)
#endif
}
