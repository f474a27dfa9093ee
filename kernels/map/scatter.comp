#version 450
// Scatter: joins each update into its place in the result, which already holds the old values.
//
// Work     An item is RUN consecutive rows of the updates, in SPREAD columns that are WIDTH apart. A workgroup
//          takes TURNS * THREADS consecutive items. Atomics on one address take turns, so updates to one
//          place are first combined: within an item, among the lanes of a subgroup, and in shared memory.
//          Shared memory holds COPIES of the whole result if that is small. Otherwise it has SLOTS, each of
//          which goes to the first place that asks for it. Frequent places are likely to come first.
// Slots    shared   `collected`, and for SLOTS their `owners`
//          load     fills `rows`, with NOWHERE for one that is dropped, and `updates`
//          combine, identity, to_bits, from_bits
//          atomic   the built-in for integers, where there is one
// Assumes  32-bit elements.
#define INTEGER_ATOMIC 0
#define FLOAT_ADD 1
#define FLOAT_MAXIMUM 2
#define FLOAT_MINIMUM 3
#define COMPARE_AND_SWAP 4
#define METHOD ${method}
#define COPIES ${copies}
#define SLOTS ${slots}
#define SHUFFLED ${shuffled}
#if METHOD == FLOAT_ADD
#extension GL_EXT_shader_atomic_float : require
#endif
#if SHUFFLED
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
${preamble}

#define Element ${type}
const uint THREADS = ${threads}, TURNS = ${turns}, ITEMS = ${items};
const uint RUN = ${run}, SPREAD = ${spread}, WIDTH = ${width}, SIZE = ${size};
const uint NOWHERE = ~0u, IDENTITY = ${identity}u;
layout(local_size_x = THREADS) in;

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Signed { int at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Elements { Element at[]; };

${shared}

uint rows[RUN];
Element updates[RUN][SPREAD];

void load(uint item) {
    ${load}
}

Element combine(Element x, Element y) { return ${combine}; }
uint to_bits(Element x) { return ${to_bits}; }
Element from_bits(uint word) { return ${from_bits}; }

// Joins by compare-and-swap, from a guess of what `word` holds.
#define SWAP_IN(word, guess, update) { \
    uint old, found = guess; \
    do { \
        old = found; \
        found = atomicCompSwap(word, old, to_bits(combine(from_bits(old), update))); \
    } while (found != old); \
}

void join_result(uint place, Element update) {
#if METHOD == INTEGER_ATOMIC || METHOD == FLOAT_ADD
    ${atomic}(Elements(${result}).at[place], update);
#elif METHOD == COMPARE_AND_SWAP
    SWAP_IN(Words(${result}).at[place], atomicOr(Words(${result}).at[place], 0u), update)
#else
    // Positive floats order like signed integers, and negative ones against unsigned integers.
    // A NaN gets the sign with which it beats all. One of the other sign that was overwritten is put back.
    const uint WINNING_NAN = METHOD == FLOAT_MAXIMUM ? 0x7fc00000u : 0xffc00000u;
    uint word = to_bits(update), old;
    if (word << 1 > 0xff000000u) word = WINNING_NAN;
#if METHOD == FLOAT_MAXIMUM
    if (int(word) >= 0) old = uint(atomicMax(Signed(${result}).at[place], int(word)));
    else old = atomicMin(Words(${result}).at[place], word);
    if (old > 0xff800000u) atomicMax(Signed(${result}).at[place], int(WINNING_NAN));
#else
    if (int(word) >= 0) old = uint(atomicMin(Signed(${result}).at[place], int(word)));
    else old = atomicMax(Words(${result}).at[place], word);
    if (int(old) > 0x7f800000) atomicMax(Words(${result}).at[place], WINNING_NAN);
#endif
#endif
}

#if COPIES || SLOTS
void collect(uint slot, Element update) {
#if METHOD == INTEGER_ATOMIC
    ${atomic}(collected[slot], update);
#else
    SWAP_IN(collected[slot], collected[slot], update)
#endif
}

#if METHOD == INTEGER_ATOMIC
#define EMPTY from_bits(IDENTITY)
#define COLLECTED(slot) collected[slot]
#else
#define EMPTY IDENTITY
#define COLLECTED(slot) from_bits(collected[slot])
#endif
#endif

void join(uint place, Element update) {
#if COPIES
    collect(place * COPIES + gl_LocalInvocationID.x % COPIES, update);
#elif SLOTS
    uint slot = place % SLOTS, owner = owners[slot];
    if (owner == NOWHERE) owner = atomicCompSwap(owners[slot], NOWHERE, place);
    if (owner == NOWHERE || owner == place) collect(slot, update);
    else join_result(place, update);
#else
    join_result(place, update);
#endif
}

void join_row(uint i, uint column) {
    [[unroll]] for (uint j = 0u; j < SPREAD; j++) join((rows[i] * SPREAD + j) * WIDTH + column, updates[i][j]);
}

void process(uint item) {
    load(min(item, ITEMS - 1u));
    uint column = item % WIDTH;
    [[unroll]] for (uint i = 0u; i < RUN; i++) rows[i] = item < ITEMS ? rows[i] : NOWHERE;
    [[unroll]] for (uint i = 0u; i + 1u < RUN; i++) {
        if (rows[i] == rows[i + 1u]) {
            [[unroll]] for (uint j = 0u; j < SPREAD; j++) updates[i + 1u][j] = combine(updates[i][j], updates[i + 1u][j]);
        } else if (rows[i] != NOWHERE) {
            join_row(i, column);
        }
    }
    const uint LAST = RUN - 1u;
#if SHUFFLED
    // Of two lanes with one place, the lower takes over. SPREAD is 1 here.
    uint place = rows[LAST] == NOWHERE ? NOWHERE : rows[LAST] * WIDTH + column;
    [[unroll]] for (uint distance = WIDTH; distance < SHUFFLED; distance *= 2u) {
        bool is_same = subgroupShuffleXor(place, distance) == place;
        Element other = subgroupShuffleXor(updates[LAST][0], distance);
        if (is_same && (gl_SubgroupInvocationID & distance) != 0u) place = NOWHERE;
        else if (is_same) updates[LAST][0] = combine(updates[LAST][0], other);
    }
    if (place != NOWHERE) join(place, updates[LAST][0]);
#else
    if (rows[LAST] != NOWHERE) join_row(LAST, column);
#endif
}

void main() {
    uint thread = gl_LocalInvocationID.x;
#if COPIES || SLOTS
    for (uint slot = thread; slot < collected.length(); slot += THREADS) {
        collected[slot] = EMPTY;
#if SLOTS
        owners[slot] = NOWHERE;
#endif
    }
    barrier();
#endif
    for (uint turn = 0u; turn < TURNS; turn++) process((GROUP * TURNS + turn) * THREADS + thread);
#if COPIES
    barrier();
    for (uint place = thread; place < SIZE; place += THREADS) {
        Element total = from_bits(IDENTITY);
        // Neighbours start at different copies, which lie in different banks.
        for (uint i = 0u; i < COPIES; i++) total = combine(total, COLLECTED(place * COPIES + (place + i) % COPIES));
        if (to_bits(total) != IDENTITY) join_result(place, total);
    }
#elif SLOTS
    barrier();
    for (uint slot = thread; slot < SLOTS; slot += THREADS) {
        if (owners[slot] != NOWHERE) join_result(owners[slot], COLLECTED(slot));
    }
#endif
}
