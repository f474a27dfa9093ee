#version 450
// Flash attention and its gradients for any device and dtype, and for decoding, where there is one query.
//
// Work     One workgroup per block; see attention.glsl. In each turn, invocation j first compares the
//          turn's row j with all own rows. Then the invocations regroup: each takes four features and
//          every LANES-th row of the turn, and adds those rows up by their weights.
// Slots    functions   load_own*, load_other*, store*: four neighbours in a row
//          shared      own[set][row][chunk]; weights[set][row][other row], of which set 0 weighs the rows
//                      for the first result, but for set 1 in a forward pass with dropout; `meeting` and
//                      `lone` by invocation; `peaks` and `shrinks` by row
// Assumes  OTHER equals THREADS, which OWN divides and which is at least WIDTH / 4.
${preamble}

${attention}
${functions}
const uint CHUNKS = WIDTH / 4u, LANES = THREADS / CHUNKS, SETS = MODE == FORWARD ? 1u : 2u;
// How many invocations look for each row's peak.
const uint SCOUTS = min(THREADS / OWN, 32u);
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)

${shared}

// Adds up the lanes' shares of four features, and of one more number.
vec4 gathered(vec4 share, inout float extra) {
    uint thread = gl_LocalInvocationID.x;
    barrier();
    meeting[thread] = share;
    lone[thread] = extra;
    barrier();
    if (thread >= CHUNKS) return share;
    for (uint lane = 1u; lane < LANES; lane++) {
        share += meeting[lane * CHUNKS + thread];
        extra += lone[lane * CHUNKS + thread];
    }
    return share;
}

void main() {
    if (!find_block()) return;
    uint thread = gl_LocalInvocationID.x, chunk = thread % CHUNKS, lane = thread / CHUNKS;
    for (uint vector = thread; vector < OWN * CHUNKS; vector += THREADS) {
        own[0][vector / CHUNKS][vector % CHUNKS] = load_own0(block * OWN + vector / CHUNKS % OWN, vector % CHUNKS);
#if MODE != FORWARD
        own[1][vector / CHUNKS][vector % CHUNKS] = load_own1(block * OWN + vector / CHUNKS % OWN, vector % CHUNKS);
#endif
    }
    if (thread < OWN) peaks[thread] = NO_PEAK;
    vec4 result0[OWN], result1[OWN];
    float totals[OWN];
    EACH(i, OWN) {
        result0[i] = result1[i] = vec4(0.0);
        totals[i] = 0.0;
    }

    [[dont_unroll]] for (uint turn = first_turn; turn < end_turn; turn++) {
        if (!MATTERS(turn)) continue;
        barrier();
        float scores[OWN], slopes[OWN];
        EACH(i, OWN) scores[i] = slopes[i] = 0.0;
        ${loop_hint} for (uint c = 0u; c < CHUNKS; c++) {
            vec4 other0 = load_other0(turn * OTHER + thread, c);
            EACH(i, OWN) scores[i] += dot(own[0][i][c], other0);
#if MODE != FORWARD
            vec4 other1 = load_other1(turn * OTHER + thread, c);
            EACH(i, OWN) slopes[i] += dot(own[1][i][c], other1);
#endif
        }
#if CAPPED
        float tanhs[OWN];
        EACH(i, OWN) scores[i] = tanhs[i] = capped(turn, i, thread, scores[i]);
#endif
        EACH(i, OWN) scores[i] = modified_score(turn, i, thread, scores[i]);

#if MODE == FORWARD
        EACH(i, OWN) weights[0][i][thread] = scores[i];
        barrier();
        if (thread < OWN * SCOUTS) {
            float found = NO_PEAK;
            EACH(n, OTHER / SCOUTS) found = max(found, weights[0][thread / SCOUTS][n * SCOUTS + thread % SCOUTS]);
            lone[thread] = found;
        }
        barrier();
        if (thread < OWN) {
            float found = peaks[thread];
            EACH(n, SCOUTS) found = max(found, lone[thread * SCOUTS + n]);
            shrinks[thread] = below_peak(peaks[thread], found);
            peaks[thread] = found;
        }
        barrier();
        EACH(i, OWN) {
            weights[0][i][thread] = below_peak(scores[i], peaks[i]);
#if DROPS
            weights[1][i][thread] = dropped(turn, i, thread, weights[0][i][thread]);
#endif
            result0[i] *= FOR_VALUES(shrinks[i]);
            totals[i] *= shrinks[i];
        }
#else
        EACH(i, OWN) {
            vec2 both = backward(turn, i, thread, scores[i], slopes[i]);
            float slope = is_kept(QUERY(turn, i, thread), KEY(turn, i, thread)) ? both.y : 0.0;
#if CAPPED
            slope = slope_before_cap(turn, i, thread, tanhs[i], slope);
#endif
            weights[0][i][thread] = slope;
            weights[1][i][thread] = both.x;
        }
#endif
        barrier();

        ${loop_hint} for (uint first = 0u; first < OTHER; first += LANES) {
            uint j = first + lane;
            if (THREADS % CHUNKS != 0u && (lane >= LANES || j >= OTHER)) continue;
#if MODE == FORWARD
            vec4 other0 = load_other1(turn * OTHER + j, chunk);
            EACH(i, OWN) totals[i] += weights[0][i][j];
            EACH(i, OWN) result0[i] += weights[DROPS][i][j] * other0;
#else
            vec4 other0 = load_other0(turn * OTHER + j, chunk);
            EACH(i, OWN) result0[i] += weights[0][i][j] * other0;
#endif
#if MODE == KEYS
            vec4 other1 = load_other1(turn * OTHER + j, chunk);
            EACH(i, OWN) result1[i] += weights[1][i][j] * other1;
#endif
        }
    }

    // The loop stays rolled, so that it is compiled once; the tests keep the results in registers.
    [[dont_unroll]] for (uint row = 0u; row < OWN; row++) {
        vec4 sum0, sum1;
        float total;
        EACH(i, OWN) if (i == row) {
            sum0 = result0[i];
            sum1 = result1[i];
            total = totals[i];
        }
        sum0 = gathered(sum0, total);
#if MODE == FORWARD
        if (thread < CHUNKS) store0(block * OWN + row, thread, DIVIDES ? sum0 / DIVISOR(block * OWN + row, total) : sum0);
        if (thread == 0u) save(block * OWN + row, peaks[row], total);
#else
        if (thread < CHUNKS) store0(block * OWN + row, thread, sum0 * SLOPE_SCALE);
#endif
#if MODE == KEYS
        sum1 = gathered(sum1, total);
        if (thread < CHUNKS) store1(block * OWN + row, thread, sum1);
#endif
    }
}
