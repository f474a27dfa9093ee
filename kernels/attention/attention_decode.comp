#version 450
// Attention with a few queries, as in decoding, which is bound by reading the keys and values.
//
// Work     One workgroup per block; see attention.glsl. CHUNKS neighbouring invocations make a lane, and
//          read whole rows between them. Each lane runs a softmax of its own over STEPS keys of every
//          turn, so the turns need no barrier. The lanes merge at the end, first within each subgroup.
// Slots    functions   load_own0, load_other*: 16 bytes of a row; store0: four neighbours in a row
//          unpack      the four floats that are part number `part` of the 16 bytes `x`
//          shared      `shares` and `peaks_and_totals`, for each subgroup and query
// Assumes  Full subgroups of SUBGROUP invocations, which CHUNKS divides. LANES divides OTHER.
#extension GL_KHR_shader_subgroup_shuffle : require
${preamble}

${attention}
${functions}
const uint SUBGROUP = ${subgroup}, SUBGROUPS = THREADS / SUBGROUP, PARTS = ${parts};
const uint CHUNKS = WIDTH / (4u * PARTS), LANES = THREADS / CHUNKS, STEPS = OTHER / LANES;
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)
#define ACROSS(from, to) [[unroll]] for (uint distance = from; distance < to; distance *= 2u)
#define Chunk ${chunk}

vec4 unpacked(Chunk x, uint part) { return ${unpack}; }

${shared}
vec4 mixed[OWN][PARTS];
float peaks[OWN], totals[OWN];

void raise_peak(uint i, float peak) {
    float shrink = below_peak(peaks[i], peak);
    peaks[i] = peak;
    totals[i] *= shrink;
    EACH(part, PARTS) mixed[i][part] *= FOR_VALUES(shrink);
}

void attend(uint lane, uint chunk) {
    Chunk queries[OWN];
    EACH(i, OWN) queries[i] = load_own0(block * OWN + i, chunk);
    [[dont_unroll]] for (uint turn = first_turn; turn < end_turn; turn++) {
        Chunk keys[STEPS], values[STEPS];
        EACH(step, STEPS) keys[step] = load_other0(turn * OTHER + step * LANES + lane, chunk);
        EACH(step, STEPS) values[step] = load_other1(turn * OTHER + step * LANES + lane, chunk);
        EACH(i, OWN) {
            float scores[STEPS], peak = peaks[i];
            EACH(step, STEPS) {
                float product = 0.0;
                EACH(part, PARTS) product += dot(unpacked(queries[i], part), unpacked(keys[step], part));
                ACROSS(1u, CHUNKS) product += subgroupShuffleXor(product, distance);
#if CAPPED
                product = capped(turn, i, step * LANES + lane, product);
#endif
                scores[step] = modified_score(turn, i, step * LANES + lane, product);
                peak = max(peak, scores[step]);
            }
            raise_peak(i, peak);
            EACH(step, STEPS) {
                float weight = below_peak(scores[step], peak);
                totals[i] += weight;
                weight = dropped(turn, i, step * LANES + lane, weight);
                EACH(part, PARTS) mixed[i][part] += weight * unpacked(values[step], part);
            }
        }
    }
}

void merge_lanes(uint chunk) {
    EACH(i, OWN) {
        float peak = peaks[i];
        ACROSS(CHUNKS, SUBGROUP) peak = max(peak, subgroupShuffleXor(peak, distance));
        raise_peak(i, peak);
        ACROSS(CHUNKS, SUBGROUP) {
            totals[i] += subgroupShuffleXor(totals[i], distance);
            EACH(part, PARTS) mixed[i][part] += subgroupShuffleXor(mixed[i][part], distance);
        }
        if (gl_SubgroupInvocationID < CHUNKS) {
            EACH(part, PARTS) shares[gl_SubgroupID][i][chunk * PARTS + part] = mixed[i][part];
        }
        if (gl_SubgroupInvocationID == 0u) peaks_and_totals[gl_SubgroupID][i] = vec2(peak, totals[i]);
    }
}

void merge_subgroups(uint i, uint four) {
    float peak = NO_PEAK, total = 0.0;
    vec4 sum = vec4(0.0);
    EACH(n, SUBGROUPS) peak = max(peak, peaks_and_totals[n][i].x);
    EACH(n, SUBGROUPS) {
        float shrink = below_peak(peaks_and_totals[n][i].x, peak);
        total += shrink * peaks_and_totals[n][i].y;
        sum += FOR_VALUES(shrink) * shares[n][i][four];
    }
    store0(block * OWN + i, four, DIVIDES ? sum / DIVISOR(block * OWN + i, total) : sum);
    if (four == 0u) save(block * OWN + i, peak, total);
}

void main() {
    if (!find_block()) return;
    uint thread = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
    EACH(i, OWN) {
        peaks[i] = NO_PEAK;
        totals[i] = 0.0;
        EACH(part, PARTS) mixed[i][part] = vec4(0.0);
    }
    attend(thread / CHUNKS, thread % CHUNKS);
    merge_lanes(thread % CHUNKS);
    barrier();
    for (uint result = thread; result < OWN * WIDTH / 4u; result += THREADS) {
        merge_subgroups(result / (WIDTH / 4u) % OWN, result % (WIDTH / 4u));
    }
}
