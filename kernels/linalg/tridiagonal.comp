#version 450
// Step k of the reduction of a symmetric matrix to three diagonals; see `tridiagonal_step` in passes/linalg/panels.py.
//
// Work     One workgroup for every ROWS rows. Each finds the new reflection for itself, so a step is one dispatch
//          and one pass over the rows and columns after k. That pass multiplies by row k as it is, because
//          the reflection's scale is not known until its end.
// Slots    shared    each subgroup's `sums`
//          load_*, store_*
#extension GL_KHR_shader_subgroup_arithmetic : require
${preamble}

const uint SUBGROUPS = ${subgroup_count}, LANES = ${lanes}, THREADS = SUBGROUPS * LANES;
const uint MATRICES = ${matrices}, ORDER = ${order}, ROWS = ${rows}, GROUPS_PER_MATRIX = (ORDER - 1u) / ROWS + 1u;
// The columns that an invocation loads together.
const uint TOGETHER = min((ORDER - 1u) / THREADS + 1u, ${together}u);
layout(local_size_x = THREADS) in;

#define Number ${type}
#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)
${shared}

int load_step() {
    ${load_step}
}

Number load_matrix(uint sheet, uint row, uint column) {
    ${load_matrix}
}

Number load_v(uint sheet, uint row) {
    ${load_v}
}

Number load_image(uint sheet, uint row) {
    ${load_image}
}

Number load_numbers(uint sheet, uint row) {
    ${load_numbers}
}

void store_matrix(uint sheet, uint row, uint column, Number value) {
    ${store_matrix}
}

void store_v(uint sheet, uint row, Number value) {
    ${store_v}
}

void store_image(uint sheet, uint row, Number value) {
    ${store_image}
}

void store_numbers(uint sheet, uint row, Number value) {
    ${store_numbers}
}

#define EACH_ROUND [[dont_unroll]] for (uint first = k / LANES * LANES + THREAD; first < ORDER; first += TOGETHER * THREADS)
#define EACH_TURN [[unroll]] for (uint turn = 0u; turn < TOGETHER; turn++)
#define EACH_ROW [[unroll]] for (uint i = 0u; i < ROWS; i++)
#define COLUMN (first + turn * THREADS)
// Invocations with no column take one that has a meaning.
#define READ_COLUMN clamp(COLUMN, k, ORDER - 1u)

uint sheet;
Number overlap;

// The last reflection subtracts `v w^T + w v^T`.
struct Pair {
    Number v, w;
};

Pair pair_at(uint row) {
    Number v = load_v(sheet, row);
    precise Number w = load_image(sheet, row) - overlap * v;
    return Pair(v, w);
}

// What is left may be all rounding error, and a reflection is orthogonal only if all agree on that.
Number reflected(Number element, Pair row, Pair column) {
    precise Number rest = element - (row.v * column.w + row.w * column.v);
    return rest;
}

void contribute(uint sum, Number own) {
    own = subgroupAdd(own);
    if (gl_SubgroupInvocationID == 0u) sums[sum][gl_SubgroupID] = own;
}

Number total(uint sum) {
    Number all = Number(0);
    [[unroll]] for (uint i = 0u; i < SUBGROUPS; i++) all += sums[sum][i];
    return all;
}

void main() {
    sheet = GROUP / GROUPS_PER_MATRIX;
    if (sheet >= MATRICES) return;
    uint k = min(uint(load_step()), ORDER - 1u), top = GROUP % GROUPS_PER_MATRIX * ROWS, own = top + THREAD;
    bool has_row = THREAD < ROWS && own < ORDER;
    if (top + ROWS <= k) {
        if (has_row) store_v(sheet, own, Number(0)), store_image(sheet, own, Number(0));
        return;
    }

    const uint SQUARES = ROWS, OVERLAP = ROWS + 1u;
    Number share = Number(0), last_tau = load_numbers(sheet, 0u);
    EACH_ROUND EACH_TURN {
        Number product = load_v(sheet, READ_COLUMN) * load_image(sheet, READ_COLUMN);
        share += COLUMN == READ_COLUMN ? product : Number(0);
    }
    contribute(OVERLAP, share);
    barrier();
    overlap = Number(0.5) * last_tau * total(OVERLAP);

    Pair leading = pair_at(k), pairs[ROWS];
    Number dots[ROWS], squares = Number(0);
    EACH_ROW pairs[i] = pair_at(min(top + i, ORDER - 1u)), dots[i] = Number(0);
    EACH_ROUND {
        // All loads come before any store, so that they wait together.
        Number elements[TOGETHER][ROWS], tails[TOGETHER];
        Pair columns[TOGETHER];
        EACH_TURN {
            columns[turn] = pair_at(READ_COLUMN), tails[turn] = load_matrix(sheet, k, READ_COLUMN);
            EACH_ROW elements[turn][i] = load_matrix(sheet, min(top + i, ORDER - 1u), READ_COLUMN);
        }
        EACH_TURN {
            bool is_tail = COLUMN > k + 1u && COLUMN < ORDER;
            Number tail = is_tail ? reflected(tails[turn], leading, columns[turn]) : Number(0);
            squares = fma(tail, tail, squares);
            EACH_ROW {
                elements[turn][i] = reflected(elements[turn][i], pairs[i], columns[turn]);
                dots[i] = fma(elements[turn][i], tail, dots[i]);
            }
        }
        EACH_TURN if (COLUMN == READ_COLUMN) {
            EACH_ROW if (ORDER % ROWS == 0u || top + i < ORDER) store_matrix(sheet, top + i, COLUMN, elements[turn][i]);
        }
    }
    // Loaded ahead of the barrier, to hide their wait.
    uint row = min(own, ORDER - 1u), next = min(k + 1u, ORDER - 1u);
    Pair pair = pair_at(row), second = pair_at(next);
    Number head = next > k ? reflected(load_matrix(sheet, k, next), leading, second) : Number(0);
    Number in_row_k = reflected(load_matrix(sheet, k, row), leading, pair);
    Number in_next_column = reflected(load_matrix(sheet, has_row ? row : k, next), pair, second);
    EACH_ROW contribute(i, dots[i]);
    contribute(SQUARES, squares);
    barrier();
    if (!has_row) return;

    // As `reflection` in passes/linalg/steps.py.
    squares = total(SQUARES);
    bool has_tail = !(squares < ${least_squares});
    Number size = np_sqrt(fma(head, head, squares)), beta = has_tail ? (head < Number(0) ? size : -size) : head;
    Number tau = has_tail ? np_divide(beta - head, beta) : Number(0);
    Number scale = has_tail ? np_divide(Number(1), head - beta) : Number(0);
    store_v(sheet, row, row <= k ? Number(0) : (row == next ? Number(1) : in_row_k * scale));
    store_image(sheet, row, row <= k ? Number(0) : tau * fma(scale, total(THREAD), in_next_column));
    if (row == k) store_numbers(sheet, 0u, tau), store_numbers(sheet, 1u, beta), store_numbers(sheet, 2u, in_row_k);
}
