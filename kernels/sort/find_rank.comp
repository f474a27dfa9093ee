#version 450
// Selection: the position of the key that has a given rank in the stable order of its row.
//
// Work     One workgroup per row, which it holds in registers. Each round counts the candidates by their
//          next four bits, and keeps those of the digit that holds the rank. The bits of a key's position
//          follow its own, and so settle ties. The rounds end when one candidate is left.
// Slots    shared    `counts`, for each round and digit
//          load_key, load_rank, store
${preamble}

const uint THREADS = ${threads}, ROWS = ${rows}, LENGTH = ${length}, HELD = (LENGTH - 1u) / THREADS + 1u;
const uint DIGITS = 16u, KEY_ROUNDS = ${key_rounds}, ROUNDS = ${rounds};
layout(local_size_x = THREADS) in;

#define POSITION(i) ((i) * THREADS + gl_LocalInvocationID.x)

${shared}

uint key_at(uint source) {
    ${load_key}
}

int rank_at(uint source) {
    ${load_rank}
}

void store(uint row, int position) {
    ${store}
}

void main() {
    if (GROUP >= ROWS) return;
    uint keys[HELD], rank = uint(rank_at(GROUP));
    bool is_candidate[HELD];
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        keys[i] = key_at(GROUP * LENGTH + min(POSITION(i), LENGTH - 1u));
        is_candidate[i] = POSITION(i) < LENGTH;
    }
    for (uint i = gl_LocalInvocationID.x; i < ROUNDS * DIGITS; i += THREADS) counts[i] = 0u;
    barrier();

    uint candidates = LENGTH;
    [[dont_unroll]] for (uint turn = 0u; turn < ROUNDS && candidates > 1u; turn++) {
        if (turn == KEY_ROUNDS) {
            [[unroll]] for (uint i = 0u; i < HELD; i++) keys[i] = POSITION(i);
        }
        uint shift = 4u * ((turn < KEY_ROUNDS ? KEY_ROUNDS : ROUNDS) - 1u - turn);
        [[unroll]] for (uint i = 0u; i < HELD; i++) {
            if (is_candidate[i]) atomicAdd(counts[turn * DIGITS + (keys[i] >> shift) % DIGITS], 1u);
        }
        barrier();
        uint chosen = 0u, passed = 0u, total = 0u;
        [[unroll]] for (uint digit = 0u; digit + 1u < DIGITS; digit++) {
            total += counts[turn * DIGITS + digit];
            if (total <= rank) chosen = digit + 1u, passed = total;
        }
        rank -= passed, candidates = counts[turn * DIGITS + chosen];
        [[unroll]] for (uint i = 0u; i < HELD; i++) {
            is_candidate[i] = is_candidate[i] && (keys[i] >> shift) % DIGITS == chosen;
        }
    }
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        if (is_candidate[i]) store(GROUP, int(POSITION(i)));
    }
}
