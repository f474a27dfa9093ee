#version 450
// All pairs: a formula of one row and one column, which is folded along either or both, or else stored.
//
// Work     A workgroup takes one strip of a sheet's rows, and goes through one part of its columns in turns.
//          In each turn an invocation computes a patch of pairs, so what it loads for a row serves several
//          columns, and the reverse. Totals over columns stay in registers to the end, and those over rows
//          are stored after each turn. Both merge in shared memory in a fixed order, so results are repeatable.
// Slots    body   the turns of one invocation, which lies `down` and `across` in its workgroup
// Assumes  Another kernel folds the totals of the parts, and of the strips.
${preamble}

const uint THREADS = ${threads};
const uint ACROSS = ${across};
const uint SHEETS = ${sheets};
const uint STRIPS = ${strips};
const uint PARTS = ${parts};
layout(local_size_x = THREADS) in;
#define THREAD gl_LocalInvocationID.x

${shared}

void process(uint sheet, uint strip, uint part, uint down, uint across) {
    ${body}
}

void main() {
    uint sheet = GROUP / (STRIPS * PARTS);
    if (sheet < SHEETS) process(sheet, GROUP / PARTS % STRIPS, GROUP % PARTS, THREAD / ACROSS, THREAD % ACROSS);
}
