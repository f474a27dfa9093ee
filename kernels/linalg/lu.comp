#version 450
// LU with partial pivoting, of WIDTH columns that are stored transposed.
//
// Work     One workgroup for each matrix. An invocation holds HELD rows, which move through its registers as in
//          substitute.comp. A swap only exchanges two rows' positions, and each result stays in the row that
//          it came from. `order` says which row ended at each position.
// Slots    shared    the `sizes` and `places` of each subgroup's best candidate, the `pivot_row`, its `origin`
//          load, store, store_pivot, store_order
// Assumes  HEIGHT >= WIDTH
#extension GL_KHR_shader_subgroup_arithmetic : require
${preamble}

const uint SUBGROUPS = ${subgroup_count}, LANES = ${lanes}, THREADS = SUBGROUPS * LANES;
const uint MATRICES = ${matrices}, WIDTH = ${width}, HEIGHT = ${height}, HELD = (HEIGHT - 1u) / THREADS + 1u;
layout(local_size_x = THREADS) in;

#define Number ${type}
#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)
#define ROW(i) ((i) * THREADS + THREAD)
${shared}

Number load(uint sheet, uint column, uint row) {
    ${load}
}

void store(uint sheet, uint column, uint row, Number value) {
    ${store}
}

void store_pivot(uint sheet, uint column, int value) {
    ${store_pivot}
}

void store_order(uint sheet, uint row, int value) {
    ${store_order}
}

struct Candidate {
    Number size;
    uint position;
};

Candidate better(Candidate a, Candidate b) {
    bool is_first = a.size > b.size || (a.size == b.size && a.position < b.position);
    return Candidate(is_first ? a.size : b.size, is_first ? a.position : b.position);
}

Candidate best_in_subgroup(Candidate own) {
    Number largest = subgroupMax(own.size);
    return Candidate(largest, subgroupMin(own.size == largest ? own.position : HEIGHT));
}

uint position_of_best(Candidate own) {
    Candidate best = best_in_subgroup(own);
    if (gl_SubgroupInvocationID == 0u) sizes[gl_SubgroupID] = best.size, places[gl_SubgroupID] = best.position;
    barrier();
    for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += LANES) {
        best = better(best, Candidate(sizes[i], places[i]));
    }
    return best_in_subgroup(best).position;
}

void main() {
    if (GROUP >= MATRICES) return;
    Number own[HELD][WIDTH];
    uint positions[HELD];
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        positions[i] = ROW(i);
        [[unroll]] for (uint j = 0u; j < WIDTH; j++) own[i][j] = load(GROUP, j, min(ROW(i), HEIGHT - 1u));
    }

    [[dont_unroll]] for (uint k = 0u; k < WIDTH; k++) {
        Candidate found = Candidate(Number(-1), HEIGHT);
        [[unroll]] for (uint i = 0u; i < HELD; i++) {
            Number size = np_isnan(own[i][0]) ? ${infinity} : abs(own[i][0]);
            if (positions[i] >= k && ROW(i) < HEIGHT) found = better(found, Candidate(size, positions[i]));
        }
        uint best = position_of_best(found);
        [[unroll]] for (uint i = 0u; i < HELD; i++) {
            if (positions[i] == best) {
                [[unroll]] for (uint j = 0u; j < WIDTH; j++) pivot_row[j] = own[i][j];
                origin[0] = ROW(i);
            }
            positions[i] = positions[i] == best ? k : (positions[i] == k ? best : positions[i]);
        }
        barrier();
        // The pivot's row is finished, and what its registers hold from here on has no meaning.
        for (uint j = THREAD; k + j < WIDTH; j += THREADS) store(GROUP, k + j, origin[0], pivot_row[j]);
        if (THREAD == 0u) store_pivot(GROUP, k, int(best));
        Number pivot = pivot_row[0] == Number(0) ? Number(1) : pivot_row[0];
        [[unroll]] for (uint i = 0u; i < HELD; i++) {
            Number factor = np_divide(own[i][0], pivot);
            if (positions[i] > k && ROW(i) < HEIGHT) store(GROUP, k, ROW(i), factor);
            [[unroll]] for (uint j = 1u; j < WIDTH; j++) own[i][j - 1u] = fma(-factor, pivot_row[j], own[i][j]);
        }
    }
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        if (ROW(i) < HEIGHT) store_order(GROUP, positions[i], int(ROW(i)));
    }
}
