#version 450
// Matrix product of float32 within TensorFloat-32's error, mostly as one product of scaled float16 copies.
//
// Work     As in matmul_khr.comp. A slice that touches an unfit block of either copy is left out, and
//          afterwards multiplied from the float32 arrays, as in matmul_pieces.comp. See scaling.py.
// Slots    fragments, halves, pieces   the files of those names
//          shared                      `unfit`, a flag for each slice, and `order`, with the fit slices first
// Assumes  As in matmul_khr.comp. TILE_K divides BLOCK.
${extensions}
#extension GL_KHR_shader_subgroup_arithmetic : require
${preamble}

${tiles}
${fragments}
${shared}
const uint BLOCK = ${block};
uint fit_count;

#define HALF_SLICES fit_count
#define HALF_SLICE(n) order[n]
${halves}
// Pieces take twice the room, so they pass half a slice at a time.
#define FLOAT_SLICES (2u * (TILES_K - fit_count))
#define FLOAT_SLICE(n) (2u * order[fit_count + (n) / 2u] + (n) % 2u)
${pieces}
// Both arguments count in blocks.
bool is_unfit_a(uint line, uint depth) {
    ${is_unfit_a}
}

bool is_unfit_b(uint line, uint depth) {
    ${is_unfit_b}
}

// The power of two by which the product of the copies falls short.
int exponent() {
    ${exponent}
}

#define EACH_SLICE for (uint slice = THREAD; slice < TILES_K; slice += THREADS)

void sort_slices() {
    EACH_SLICE {
        uint depth = slice * TILE_K / BLOCK, found = 0u;
        [[unroll]] for (uint i = 0u; i < TILE_M; i += BLOCK) found |= uint(is_unfit_a((first_row + i) / BLOCK, depth));
        [[unroll]] for (uint j = 0u; j < TILE_N; j += BLOCK) found |= uint(is_unfit_b((first_column + j) / BLOCK, depth));
        unfit[slice] = found;
        order[slice] = slice;
    }
    barrier();
    uint own_count = 0u;
    for (uint slice = gl_SubgroupInvocationID; slice < TILES_K; slice += SUBGROUP) own_count += unfit[slice];
    fit_count = TILES_K - subgroupAdd(own_count);
    if (fit_count < TILES_K) EACH_SLICE {
        uint before = 0u;
        for (uint other = 0u; other < slice; other++) before += unfit[other];
        order[unfit[slice] == 1u ? fit_count + before : slice - before] = slice;
    }
    // Any slice can be multiplied in pieces, so one that would not fill a round is.
    fit_count -= fit_count % ROUND;
    barrier();
}

void main() {
    if (!find_tile()) return;
    start();
    // The first slice is most often fit, so it need not wait for the flags.
    fetch(0u);
    int whole = exponent(), some = whole >> 1;
    sort_slices();
    if (order[0] != 0u) fetch(order[0]);
    if (fit_count > 0u) multiply_halves();
    // The power may be beyond float32, though the results are not.
    EACH_FRAGMENT totals[i][j] = totals[i][j] * intBitsToFloat(some + 127 << 23);
    // In a branch, the driver cannot join the two factors.
    if (whole != some) EACH_FRAGMENT totals[i][j] = totals[i][j] * intBitsToFloat(whole - some + 127 << 23);
    if (fit_count < TILES_K) multiply_pieces();
    barrier();
    finish();
}
