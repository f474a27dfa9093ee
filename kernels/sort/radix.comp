#version 450
// A stable radix sort of each TILE keys of a row, by their bits from FIRST_BIT to END_BIT, a byte at a time.
// As ONE_PASS of a longer sort it takes one byte, and sends each key to its place in the whole row.
//
// Work     One workgroup per tile. Each subgroup holds consecutive keys, and ranks LANES of them at once:
//          a ballot on each bit leaves a lane with its *peers*, the lanes that have the same digit.
//          The keys then change places in shared memory, so that those of one digit are stored together.
//          The tile is filled up with the largest key, and since the sort is stable, those stay last.
// Slots    shared          `counts` for each subgroup and digit, `exchanged` for each place,
//                          `offsets` for each digit, and two rows of `sums` for each subgroup
//          load_key, store_key
//          load_payload, payload_bits, store_payload   what moves with a key: its position, or any word
//          load_total      for [row, tile, digit]: how many keys up to the end of that tile have that digit
// Assumes  LANES is at most 32. LANES and SUBGROUPS are powers of two.
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_shuffle : require
${preamble}

const bool ONE_PASS = ${is_one_pass} == 1;
const uint SUBGROUPS = ${subgroup_count}, LANES = ${lanes}, HELD = ${held}, THREADS = SUBGROUPS * LANES;
const uint TILE = ${tile}, TILES = ${tiles}, LENGTH = ${length}, TILES_PER_ROW = (LENGTH - 1u) / TILE + 1u;
const uint FIRST_BIT = ${first_bit}, END_BIT = ${end_bit};
const uint DIGITS = 256u, OWN_DIGITS = (DIGITS - 1u) / THREADS + 1u;
layout(local_size_x = THREADS) in;

#define LANE gl_SubgroupInvocationID
#define THREAD (gl_SubgroupID * LANES + LANE)
// The place in the tile of an invocation's key number i.
#define PLACE(i) ((gl_SubgroupID * HELD + (i)) * LANES + LANE)

${shared}

uint keys[HELD], payloads[HELD], ranks[HELD];

uint key_at(uint source) {
    ${load_key}
}

${payload_type} payload_at(uint source) {
    ${load_payload}
}

uint total_at(uint source) {
    ${load_total}
}

void store_key(uint destination, uint word) {
    ${store_key}
}

void store_payload(uint destination, uint word) {
    ${store_payload}
}

// Ranks each key among the subgroup's keys of the same digit, and counts those.
void rank_in_subgroup(uint shift) {
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        uint digit = (keys[i] >> shift) % DIGITS, peers = ~0u >> (32u - LANES);
        [[unroll]] for (uint bit = 1u; bit < DIGITS; bit *= 2u) {
            bool is_set = (digit & bit) != 0u;
            peers &= subgroupBallot(is_set).x ^ (is_set ? 0u : ~0u);
        }
        uint last_peer = findMSB(peers), earlier = 0u;
        if (LANE == last_peer) earlier = atomicAdd(counts[gl_SubgroupID][digit], bitCount(peers));
        ranks[i] = subgroupShuffle(earlier, last_peer) + bitCount(peers & ((1u << LANE) - 1u));
    }
}

// The sum of `own` over all earlier invocations.
uint sum_before(uint own, uint row) {
    uint sum = subgroupInclusiveAdd(own);
    if (SUBGROUPS == 1u) return sum - own;
    if (LANE == LANES - 1u) sums[row][gl_SubgroupID] = sum;
    barrier();
    [[unroll]] for (uint other = 0u; other + 1u < SUBGROUPS; other++) {
        sum += other < gl_SubgroupID ? sums[row][other] : 0u;
    }
    return sum - own;
}

#define FOR_OWN_DIGITS \
    [[unroll]] for (uint n = 0u; n < OWN_DIGITS; n++) if (THREAD < DIGITS)
#define OWN_DIGIT (n + THREAD * OWN_DIGITS)

// Sets the `offsets` to where, in the row, the tile's keys of each digit begin.
void find_offsets() {
    uint tile = GROUP % TILES_PER_ROW, last_tile = GROUP - tile + TILES_PER_ROW - 1u;
    uint in_row[OWN_DIGITS], in_earlier_tiles[OWN_DIGITS], own = 0u;
    FOR_OWN_DIGITS {
        in_row[n] = total_at(last_tile * DIGITS + OWN_DIGIT);
        in_earlier_tiles[n] = total_at((max(GROUP, 1u) - 1u) * DIGITS + OWN_DIGIT);
        own += in_row[n];
    }
    uint start = sum_before(own, 1u);
    FOR_OWN_DIGITS {
        offsets[OWN_DIGIT] = start + (tile > 0u ? in_earlier_tiles[n] : 0u);
        start += in_row[n];
    }
}

// Turns the `counts` into the places where each subgroup's keys of each digit begin.
void find_starts() {
    uint own = 0u;
    FOR_OWN_DIGITS {
        [[unroll]] for (uint subgroup = 0u; subgroup < SUBGROUPS; subgroup++) own += counts[subgroup][OWN_DIGIT];
    }
    uint start = sum_before(own, 0u);
    FOR_OWN_DIGITS {
        if (ONE_PASS) offsets[OWN_DIGIT] -= start;
        [[unroll]] for (uint subgroup = 0u; subgroup < SUBGROUPS; subgroup++) {
            uint count = counts[subgroup][OWN_DIGIT];
            counts[subgroup][OWN_DIGIT] = start;
            start += count;
        }
    }
}

void sort_by_digit(uint shift) {
    for (uint digit = LANE; digit < DIGITS; digit += LANES) counts[gl_SubgroupID][digit] = 0u;
    barrier();
    rank_in_subgroup(shift);
    barrier();
    find_starts();
    barrier();
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        ranks[i] += counts[gl_SubgroupID][(keys[i] >> shift) % DIGITS];
        exchanged[ranks[i]] = keys[i];
    }
    barrier();
    [[unroll]] for (uint i = 0u; i < HELD; i++) keys[i] = exchanged[PLACE(i)];
    barrier();
    [[unroll]] for (uint i = 0u; i < HELD; i++) exchanged[ranks[i]] = payloads[i];
    barrier();
    [[unroll]] for (uint i = 0u; i < HELD; i++) payloads[i] = exchanged[PLACE(i)];
}

void main() {
    if (GROUP >= TILES) return;
    uint row = GROUP / TILES_PER_ROW * LENGTH, skipped = GROUP % TILES_PER_ROW * TILE;
    uint count = min(TILE, LENGTH - skipped);
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        uint source = row + skipped + min(PLACE(i), count - 1u), key = key_at(source);
        keys[i] = PLACE(i) < count ? key : ~0u;
        ${payload_type} payload = payload_at(source);
        payloads[i] = ${payload_bits};
    }
    if (ONE_PASS) find_offsets();
    [[dont_unroll]] for (uint shift = FIRST_BIT; shift < END_BIT; shift += 8u) sort_by_digit(shift);
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        uint destination = row + PLACE(i) + (ONE_PASS ? offsets[(keys[i] >> FIRST_BIT) % DIGITS] : skipped);
        if (PLACE(i) < count) {
            store_key(destination, keys[i]);
            store_payload(destination, payloads[i]);
        }
    }
}
