#version 450
// Matrix product of float32 within TensorFloat-32's error, mostly as one product of scaled float16 copies.
//
// Work     As in matmul_khr.comp. Each subgroup keeps its totals in the scale of the blocks in hand, which changes
//          from slice to slice. A slice that touches an unfit block of either copy is left out, and afterwards
//          multiplied from the float32 arrays, as in matmul_pieces.comp. See scaling.py.
// Slots    fragments, halves, pieces   the files of those names
//          shared   `powers`, each subgroup's scale for each slice, and `order`, with the fit slices first
// Assumes  As in matmul_khr.comp. PART_M, PART_N and TILE_K divide BLOCK.
${extensions}
#extension GL_KHR_shader_subgroup_arithmetic : require
${preamble}

${tiles}
${fragments}
${shared}
const uint BLOCK = ${block};
// Powers of two count down from that of the subgroup's largest slice. Within this range, totals can neither
// overflow nor lose digits.
const int LEAST_POWER = -80, UNFIT = 1;
int largest, power = 0;
uint fit_count;

void scale_totals(int exponent) {
    float factor = intBitsToFloat(exponent + 127 << 23);
    EACH_FRAGMENT totals[i][j] = totals[i][j] * factor;
}

void change_power(int next) {
    scale_totals(power - next);
    power = next;
}

#define HALF_SLICES fit_count
#define HALF_SLICE(n) order[n]
#define BEFORE_SLICE(n) change_power(powers[gl_SubgroupID][order[n]]);
${halves}
// Pieces take twice the room, so they pass half a slice at a time.
#define FLOAT_SLICES (2u * (TILES_K - fit_count))
#define FLOAT_SLICE(n) (2u * order[fit_count + (n) / 2u] + (n) % 2u)
${pieces}
// Whether a block is unfit, and its exponent. Both arguments count in blocks.
ivec2 describe_a(uint line, uint depth) {
    ${describe_a}
}

ivec2 describe_b(uint line, uint depth) {
    ${describe_b}
}

#define EACH_SLICE for (uint slice = gl_SubgroupInvocationID; slice < TILES_K; slice += SUBGROUP)

void find_powers() {
    largest = 0;
    EACH_SLICE {
        ivec2 a = describe_a((first_row + part_row) / BLOCK, slice * TILE_K / BLOCK);
        ivec2 b = describe_b((first_column + part_column) / BLOCK, slice * TILE_K / BLOCK);
        int exponent = a.x + b.x > 0 ? -1 : a.y == 0 || b.y == 0 ? 0 : a.y + b.y;
        powers[gl_SubgroupID][slice] = exponent;
        largest = max(largest, exponent);
    }
    largest = subgroupMax(largest);
    EACH_SLICE {
        // Any power suits a product of zeros.
        int exponent = powers[gl_SubgroupID][slice], own = exponent == 0 ? 0 : exponent - largest;
        powers[gl_SubgroupID][slice] = exponent < 0 || own < LEAST_POWER ? UNFIT : own;
    }
    barrier();
}

uint is_unfit(uint slice) {
    int most = 0;
    [[unroll]] for (uint subgroup = 0u; subgroup < SUBGROUPS; subgroup++) most = max(most, powers[subgroup][slice]);
    return uint(most == UNFIT);
}

void sort_slices() {
    uint own_count = 0u;
    EACH_SLICE own_count += is_unfit(slice);
    fit_count = TILES_K - subgroupAdd(own_count);
    uint earlier = 0u;
    if (gl_SubgroupID == 0u) for (uint first = 0u; first < TILES_K; first += SUBGROUP) {
        uint slice = first + gl_SubgroupInvocationID, own = slice < TILES_K ? is_unfit(slice) : 0u;
        uint before = earlier + subgroupExclusiveAdd(own);
        if (slice < TILES_K) order[own == 1u ? fit_count + before : slice - before] = slice;
        earlier += subgroupAdd(own);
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
    find_powers();
    sort_slices();
    if (order[0] != 0u) fetch(order[0]);
    if (fit_count > 0u) multiply_halves();
    // The scale may be beyond float32, though the results are not. In a branch, its two halves cannot be joined.
    int whole = max(largest + power - 2 * ${top}, -252), some = clamp(whole, -126, 127);
    scale_totals(some);
    if (whole != some) scale_totals(whole - some);
    if (fit_count < TILES_K) multiply_pieces();
    barrier();
    finish();
}
