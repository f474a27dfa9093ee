${type} ${name}_pair(${type} a, ${type} b) {
    return ${combine};
}

// Merges one value from each lane of a band, and gives every lane the result.
${type} ${name}(${type} total) {
#if SHUFFLED > 1
    [[unroll]] for (uint distance = 1u; distance < SHUFFLED; distance *= 2u) {
        total = ${name}_pair(total, ${neighbour});
    }
#endif
    // Each round through shared memory merges up to eight totals that cover `merged` lanes each.
    [[unroll]] for (uint merged = SHUFFLED; merged < ROW_LANES; merged *= 8u) {
        uint count = min(8u, ROW_LANES / merged), step = merged * LANE_STEP;
        uint first = THREAD - THREAD / step % count * step;
        barrier();
        partial_${type}[THREAD] = total;
        barrier();
        total = partial_${type}[first];
        [[unroll]] for (uint i = 1u; i < 8u; i++) {
            if (i < count) total = ${name}_pair(total, partial_${type}[first + i * step]);
        }
    }
    return total;
}
