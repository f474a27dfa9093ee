#version 450
// Running totals of an associative `combine` along lines, or with TOTALS_ONLY the total of each line.
// A line is one span of the positions of one column. It starts from the total of the spans before it.
//
// Work     LANES invocations share a line, and take it in TURNS. In each, a lane runs through RUN elements,
//          the lanes' totals double their reach in shared memory, and a lane's elements then take in the total
//          before them. The order is fixed, so results are repeatable, and no identity is needed.
//          SIDE_BY_SIDE neighbouring invocations take neighbouring lines, which are neighbours in memory.
// Slots    state     the fields of an element
//          shared    `totals`, two rows with an element for each invocation
//          combine, load, load_start, store
// Assumes  THREADS is a multiple of LANES * SIDE_BY_SIDE. What lies past a line's end is never stored.
${preamble}

const bool TOTALS_ONLY = ${totals_only} == 1;
const uint THREADS = ${threads}, LANES = ${lanes}, SIDE_BY_SIDE = ${side_by_side}, RUN = ${run}, TURNS = ${turns};
const uint LINES = ${lines}, SPANS = ${spans}, COLUMNS = ${columns};
layout(local_size_x = THREADS) in;

struct State { ${state} };
${shared}

State items[RUN];

State combine(State earlier, State later) {
    ${combine}
}

// `run` counts the runs from the start of the column.
void load(uint sheet, uint run, uint column) {
    ${load}
}

State load_start(uint sheet, uint span, uint column) {
    ${load_start}
}

void store(uint sheet, uint span, uint run, uint column, bool is_real) {
    ${store}
}

void main() {
    uint thread = gl_LocalInvocationID.x, lane = thread / SIDE_BY_SIDE % LANES;
    uint line = (GROUP * THREADS + thread) / (LANES * SIDE_BY_SIDE) * SIDE_BY_SIDE + thread % SIDE_BY_SIDE;
    bool is_real = line < LINES;
    line = min(line, LINES - 1u);
    uint sheet = line / COLUMNS / SPANS, span = line / COLUMNS % SPANS, column = line % COLUMNS;

    bool has_carry = !TOTALS_ONLY && span > 0u;
    State carry = load_start(sheet, max(span, 1u) - 1u, column);
    // The two rows of `totals` take turns, so that one barrier in each round is enough.
    uint side = 0u;
    for (uint turn = 0u; turn < TURNS; turn++) {
        uint run = (span * TURNS + turn) * LANES + lane;
        load(sheet, run, column);
        if (has_carry && lane == 0u) items[0] = combine(carry, items[0]);
        [[unroll]] for (uint i = 1u; i < RUN; i++) items[i] = combine(items[i - 1u], items[i]);
        carry = items[RUN - 1u], has_carry = true;
        if (LANES > 1u) {
            totals[side][thread] = carry;
            barrier();
            for (uint reach = 1u; reach < LANES; reach *= 2u) {
                if (lane >= reach) carry = combine(totals[side][thread - reach * SIDE_BY_SIDE], carry);
                side ^= 1u;
                totals[side][thread] = carry;
                barrier();
            }
            if (!TOTALS_ONLY && lane > 0u) {
                State before = totals[side][thread - SIDE_BY_SIDE];
                [[unroll]] for (uint i = 0u; i + 1u < RUN; i++) items[i] = combine(before, items[i]);
            }
            items[RUN - 1u] = carry;
            carry = totals[side][thread + (LANES - 1u - lane) * SIDE_BY_SIDE];
            side ^= 1u;
        }
        if (!TOTALS_ONLY) store(sheet, span, run, column, is_real);
    }
    if (TOTALS_ONLY) store(sheet, span, 0u, column, is_real && lane == LANES - 1u);
}
