#version 450
// Starts a pass of a radix sort: counts, in each TILE keys of a row, every value of the byte at SHIFT.
//
// Work     One workgroup per tile, which counts in shared memory.
// Slots    shared    `counts`, for each digit
//          load_key  the key at a position
//          store     one count
${preamble}

const uint THREADS = ${threads}, TILE = ${tile}, TILES = ${tiles}, LENGTH = ${length}, SHIFT = ${shift};
const uint DIGITS = 256u, TILES_PER_ROW = (LENGTH - 1u) / TILE + 1u, HELD = (TILE - 1u) / THREADS + 1u;
layout(local_size_x = THREADS) in;

${shared}

uint key_at(uint source) {
    ${load_key}
}

void store(uint destination, uint count) {
    ${store}
}

void main() {
    if (GROUP >= TILES) return;
    uint thread = gl_LocalInvocationID.x, skipped = GROUP % TILES_PER_ROW * TILE;
    uint start = GROUP / TILES_PER_ROW * LENGTH + skipped, count = min(TILE, LENGTH - skipped);
    uint keys[HELD];
    [[unroll]] for (uint i = 0u; i < HELD; i++) keys[i] = key_at(start + min(i * THREADS + thread, count - 1u));
    for (uint digit = thread; digit < DIGITS; digit += THREADS) counts[digit] = 0u;
    barrier();
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        if (i * THREADS + thread < count) atomicAdd(counts[(keys[i] >> SHIFT) % DIGITS], 1u);
    }
    barrier();
    for (uint digit = thread; digit < DIGITS; digit += THREADS) store(GROUP * DIGITS + digit, counts[digit]);
}
