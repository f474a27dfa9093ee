#version 450
// Map: process(item) for every item below ITEMS.
//
// Work     One invocation per item. An item is an element, or as many neighbours as make a vector,
//          or all the elements along a short axis.
// Slots    body   loads, computes and stores one item
//          totals   totals.glsl, if the body needs a number that it folds for itself
// Assumes  If the body has a barrier, ITEMS is a multiple of THREADS.
${preamble}

const uint THREADS = ${threads};
const uint ITEMS = ${items};
layout(local_size_x = THREADS) in;
${shared}
${totals}
void process(uint item) {
    ${body}
}

void main() {
    ${fold_totals}uint item = GROUP * THREADS + gl_LocalInvocationID.x;
    if (item < ITEMS) process(item);
}
