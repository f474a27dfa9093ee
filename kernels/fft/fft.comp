#version 450
// Fourier transform: store(line, k, the sum of load(line, j) * exp(-2 pi i j k / POINTS)), for k < KEPT.
//
// Work     One workgroup for LINES lines, which stay in shared memory from their load to their store.
//          Stockham's passes leave the frequencies in order, so nothing is permuted.
// Slots    load, store   one point, with the work before and after it
//          root          the passes' roots of unity
//          passes        a pass.glsl for each factor of POINTS
//          steps         the calls. The first pass loads, and the last stores, unless lines are very short
// Assumes  A step that writes `held` ends with a barrier. One that also reads it has another in between.
${preamble}

const uint THREADS = ${threads};
const uint POINTS = ${points};
const uint KEPT = ${kept};
const uint LINES = ${lines};
const uint ALL_LINES = ${all_lines};
layout(local_size_x = THREADS) in;

#define Complex ${complex}
${shared}

Complex times(Complex a, Complex b) { return Complex(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }

Complex times_minus_i(Complex a) { return Complex(a.y, -a.x); }

Complex root(uint k) {
    ${root}
}

Complex load(uint line, uint k) {
    ${load}
}

void store(uint line, uint k, Complex frequency) {
    ${store}
}

// These number the workgroup's own lines. The last workgroup may have too many, and repeats a line.
Complex from_memory(uint line, uint k) { return load(min(GROUP * LINES + line, ALL_LINES - 1u), k); }

void to_memory(uint line, uint k, Complex frequency) {
    bool has_line = ALL_LINES % LINES == 0u || GROUP * LINES + line < ALL_LINES;
    if (has_line && (KEPT == POINTS || k < KEPT)) store(GROUP * LINES + line, k, frequency);
}

Complex from_shared(uint line, uint k) { return held[line * ${room}u + k + k / ${gap}u]; }

void to_shared(uint line, uint k, Complex point) { held[line * ${room}u + k + k / ${gap}u] = point; }

void load_lines() {
    for (uint item = gl_LocalInvocationID.x; item < LINES * POINTS; item += THREADS) {
        to_shared(item / POINTS, item % POINTS, from_memory(item / POINTS, item % POINTS));
    }
    barrier();
}

void store_lines() {
    for (uint item = gl_LocalInvocationID.x; item < LINES * KEPT; item += THREADS) {
        to_memory(item / KEPT, item % KEPT, from_shared(item / KEPT, item % KEPT));
    }
}

${passes}
void main() {
    if (GROUP * LINES >= ALL_LINES) return;
    ${steps}
}
