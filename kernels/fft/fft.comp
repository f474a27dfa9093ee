#version 450
// Fourier transform: store(line, k, the sum of load(line, j) * root(j * k)), for k below KEPT.
//
// Work     One workgroup for LINES lines, which stay in shared memory from their load to their store.
//          Stockham's passes leave the frequencies in order, so nothing is permuted.
// Slots    load, store   one point, with the work before and after it
//          root          exp(-2 pi i k / POINTS)
//          passes        a pass.glsl for each factor of POINTS
${preamble}

const uint THREADS = ${threads};
const uint POINTS = ${points};
const uint KEPT = ${kept};
const uint LINES = ${lines};
const uint ALL_LINES = ${all_lines};
// Whether neighbours in memory belong to different lines. Neighbouring invocations then do so too.
const bool LOADS_ACROSS = ${loads_across};
const bool STORES_ACROSS = ${stores_across};
layout(local_size_x = THREADS) in;

#define Complex ${complex}
${shared}
#define AT(line, k) held[(line) * ${room}u + (k) + (k) / ${gap}u]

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

${passes}
void main() {
    uint first = GROUP * LINES;
    if (first >= ALL_LINES) return;
    for (uint item = gl_LocalInvocationID.x; item < LINES * POINTS; item += THREADS) {
        uint line = LOADS_ACROSS ? item % LINES : item / POINTS, k = LOADS_ACROSS ? item / LINES : item % POINTS;
        AT(line, k) = load(min(first + line, ALL_LINES - 1u), k);
    }
    barrier();
    ${run_passes}
    for (uint item = gl_LocalInvocationID.x; item < LINES * KEPT; item += THREADS) {
        uint line = STORES_ACROSS ? item % LINES : item / KEPT, k = STORES_ACROSS ? item / LINES : item % KEPT;
        if (first + line < ALL_LINES) store(first + line, k, AT(line, k));
    }
}
