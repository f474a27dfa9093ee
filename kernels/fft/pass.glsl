// One pass of Stockham's algorithm: RADIX transforms of length SPAN become one. An invocation holds the
// points of its butterflies in registers across a barrier, so one array serves as source and destination.
void pass${span}() {
    const uint RADIX = ${radix}u, SPAN = ${span}u, EACH_LINE = POINTS / RADIX, ALL = LINES * EACH_LINE;
    const uint TURNS = (ALL + THREADS - 1u) / THREADS;
    // Whether neighbours in memory belong to different lines. Neighbouring invocations then do so too.
    const bool ACROSS = ${across};
    Complex points[TURNS][RADIX];
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
        uint item = min(turn * THREADS + gl_LocalInvocationID.x, ALL - 1u);
        uint line = ACROSS ? item % LINES : item / EACH_LINE, j = ACROSS ? item / LINES : item % EACH_LINE;
        Complex x[RADIX];
        [[unroll]] for (uint r = 0u; r < RADIX; r++) {
            x[r] = ${read}(line, j + r * EACH_LINE);
            if (SPAN > 1u && r > 0u) x[r] = times(x[r], root(r * SPAN + j % SPAN));
        }
        ${butterfly}
    }
    ${after_reading}
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
        uint item = turn * THREADS + gl_LocalInvocationID.x;
        uint line = ACROSS ? item % LINES : item / EACH_LINE, j = ACROSS ? item / LINES : item % EACH_LINE;
        if (item < ALL) {
            [[unroll]] for (uint r = 0u; r < RADIX; r++) {
                ${write}(line, (j / SPAN * RADIX + r) * SPAN + j % SPAN, points[turn][r]);
            }
        }
    }
    ${after_writing}
}
