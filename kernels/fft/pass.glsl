// One pass of Stockham's algorithm: RADIX transforms of length SPAN become one. An invocation holds the
// points of its butterflies in registers across a barrier, so one array serves as source and destination.
void pass${span}() {
    const uint RADIX = ${radix}u, SPAN = ${span}u, EACH_LINE = POINTS / RADIX, ALL = LINES * EACH_LINE;
    const uint TURNS = (ALL + THREADS - 1u) / THREADS;
    Complex points[TURNS][RADIX];
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
        uint item = min(turn * THREADS + gl_LocalInvocationID.x, ALL - 1u), j = item % EACH_LINE;
        Complex x[RADIX];
        [[unroll]] for (uint r = 0u; r < RADIX; r++) {
            x[r] = AT(item / EACH_LINE, j + r * EACH_LINE);
            if (SPAN > 1u && r > 0u) x[r] = times(x[r], root(j % SPAN * r * (EACH_LINE / SPAN)));
        }
        ${butterfly}
    }
    barrier();
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
        uint item = turn * THREADS + gl_LocalInvocationID.x, j = item % EACH_LINE;
        if (item < ALL) {
            [[unroll]] for (uint r = 0u; r < RADIX; r++) {
                AT(item / EACH_LINE, (j / SPAN * RADIX + r) * SPAN + j % SPAN) = points[turn][r];
            }
        }
    }
    barrier();
}
