#version 450
// Sums down the columns of several arrays in one pass, or the moments of one; see passes/column_sums.py.
//
// Work     One workgroup for each part of the rows and each band of SIDE * WIDTH columns. An invocation has WIDTH
//          neighbouring columns, and every LANES-th row. The lanes merge in a fixed order.
// Slots    load    fills `values` from a row of the workgroup's part, and says whether that exists
//          store   stores `results` for a column of the band
//          shared  `shares` by lane and column, and `merged` by column
// Assumes  A part's first row exists.
${preamble}

#define MOMENTS ${moments}
const uint GROUPS = ${groups}, ROUNDS = ${rounds}, TOGETHER = ${together};
const uint SIDE = ${side}, LANES = ${lanes}, WIDTH = ${width}, OPERANDS = ${operands}, RESULTS = ${results};
const uint THREADS = SIDE * LANES, BAND = SIDE * WIDTH;
layout(local_size_x = THREADS) in;
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)
#define EACH_COLUMN for (uint column = gl_LocalInvocationID.x; column < BAND; column += THREADS)

${shared}
float values[OPERANDS][WIDTH], totals[RESULTS][WIDTH], results[RESULTS];

bool load(uint group, uint row, uint chunk) {
    ${load}
}

void store(uint group, uint column) {
    ${store}
}

// Adds up one of the `totals` over the lanes.
void merge(uint n, uint lane, uint chunk) {
    EACH(c, WIDTH) shares[lane][chunk * WIDTH + c] = totals[n][c];
    barrier();
    EACH_COLUMN {
        float total = 0.0;
        EACH(other, LANES) total += shares[other][column];
        merged[n][column] = total;
    }
    barrier();
}

#if MOMENTS
// Welford's update of a running mean, which never subtracts two large squares. It sees each element less the
// part's first, so that the mean keeps its digits however far from 0 the data lie.
const uint SUM = 0u, FIRST = 1u, OFFSET = 2u, SQUARES = 3u;
float count = 0.0;

void add(bool exists) {
    count += float(exists);
    float share = exists ? 1.0 / count : 0.0;
    EACH(c, WIDTH) {
        precise float shifted = exists ? values[0][c] - totals[FIRST][c] : totals[OFFSET][c];
        precise float before = shifted - totals[OFFSET][c];
        totals[OFFSET][c] += before * share;
        precise float after = shifted - totals[OFFSET][c];
        totals[SQUARES][c] += before * after;
        totals[SUM][c] += exists ? values[0][c] : 0.0;
    }
}

void merge_all(uint lane, uint chunk) {
    float means[WIDTH], whole = float(${part_rows});
    EACH(c, WIDTH) {
        means[c] = totals[OFFSET][c];
        totals[OFFSET][c] *= count / whole;
        if (lane == 0u) merged[FIRST][chunk * WIDTH + c] = totals[FIRST][c];
    }
    merge(SUM, lane, chunk);
    merge(OFFSET, lane, chunk);
    EACH(c, WIDTH) {
        precise float apart = means[c] - merged[OFFSET][chunk * WIDTH + c];
        totals[SQUARES][c] += count * apart * apart;
    }
    merge(SQUARES, lane, chunk);
}
#else
void add(bool exists) {
    EACH(n, OPERANDS) EACH(c, WIDTH) totals[n][c] += exists ? values[n][c] : 0.0;
}

void merge_all(uint lane, uint chunk) {
    EACH(n, RESULTS) merge(n, lane, chunk);
}
#endif

void main() {
    if (GROUP >= GROUPS) return;
    uint lane = gl_LocalInvocationID.x / SIDE, chunk = gl_LocalInvocationID.x % SIDE;
    EACH(n, RESULTS) EACH(c, WIDTH) totals[n][c] = 0.0;
#if MOMENTS
    load(GROUP, 0u, chunk);
    EACH(c, WIDTH) totals[FIRST][c] = values[0][c];
#endif
    // Several rows a round keep several loads in flight.
    [[dont_unroll]] for (uint round = 0u; round < ROUNDS; round++) {
        EACH(turn, TOGETHER) add(load(GROUP, (round * TOGETHER + turn) * LANES + lane, chunk));
    }
    merge_all(lane, chunk);
    EACH_COLUMN {
        EACH(n, RESULTS) results[n] = merged[n][column];
        store(GROUP, column);
    }
}
