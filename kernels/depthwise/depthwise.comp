#version 450
// Depthwise convolution, and the gradient of its filters; see compiler/passes/lines.py.
//
// Work     An invocation has WIDTH neighbouring channels. In each turn it loads the pixels of one line that lie
//          under a strip of STRIP results, and uses each for every tap that meets it. Forwards, the turns are
//          the filter's lines, and it sums `strip`. For the gradient they are strips, and it sums `taps`.
// Slots    load    fills `pixels`, and whichever of `strip` and `taps` is not summed
//          store   stores the other, with the epilogue
//          place   where in `pixels` result j meets tap k
//          exists  whether result j of the turn's strip lies within its row
${preamble}

#define GRADIENT ${gradient}
const uint THREADS = ${threads}, ITEMS = ${items}, TURNS = ${turns};
const uint WIDTH = ${width}, STRIP = ${strip}, TAPS = ${taps}, PIXELS = ${pixels};
layout(local_size_x = THREADS) in;
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)

float pixels[PIXELS][WIDTH], strip[STRIP][WIDTH], taps[TAPS][WIDTH];

void load(uint item, uint turn) {
    ${load}
}

void store(uint item) {
    ${store}
}

void main() {
    uint item = GROUP * THREADS + gl_LocalInvocationID.x;
    if (item >= ITEMS) return;
    EACH(c, WIDTH) {
        EACH(j, STRIP) strip[j][c] = 0.0;
        EACH(k, TAPS) taps[k][c] = 0.0;
    }
    ${loop_hint} for (uint turn = 0u; turn < TURNS; turn++) {
        load(item, turn);
#if GRADIENT
        // Past the end of a row there may be an infinite pixel, which a cotangent of 0 would not cancel.
        EACH(j, STRIP) if (${exists}) {
            EACH(k, TAPS) EACH(c, WIDTH) taps[k][c] += pixels[${place}][c] * strip[j][c];
        }
#else
        EACH(j, STRIP) EACH(k, TAPS) EACH(c, WIDTH) strip[j][c] += pixels[${place}][c] * taps[k][c];
#endif
    }
    store(item);
}
