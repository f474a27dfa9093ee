// What the attention templates share.
//
// A workgroup holds OWN rows of one side, and passes over the other side in turns of OTHER rows:
//
//   MODE      own0, own1      other0, other1   results
//   FORWARD   q               k, v             the weighted values, and each row's peak and total
//   QUERIES   q, cotangent    k, v             the cotangent of q
//   KEYS      k, v            q, cotangent     the cotangents of k and v
//
// All arrays have WIDTH features, and read as zeros past their last row.
#define FORWARD 0
#define QUERIES 1
#define KEYS 2
#define MODE ${mode}
#define CAPPED ${capped}
#define DROPS ${drops}
const uint OWN = ${own}, OTHER = ${other}, WIDTH = ${width}, THREADS = ${threads};
const uint BATCHES = ${batches}, OWN_BLOCKS = ${own_blocks}, OTHER_BLOCKS = ${other_blocks};
// Finite, so that a turn with no visible key leaves the running peak and total as they are.
const float NO_PEAK = -3.4028235e38, LOG2_E = 1.44269504;
// The values of a part of the keys are divided only once all parts have been merged.
const bool DIVIDES = ${divides};
layout(local_size_x = THREADS) in;

uint batch, block, first_turn, end_turn;
float scale;
bool skips;

float load_scale() {
    ${scale}
}

bool is_kept(uint query, uint key) {
    ${mask}
}

float bias(uint query, uint key) {
    ${bias}
}

// Whether the keys outside the spans are proved to have no effect.
bool may_skip() {
    ${may_skip}
}

// For a block of queries: the first key that matters, the first whose score is modified, and the end.
uvec3 span(uint query_block) {
    ${span}
}

// For gradients: a query's peak, the inverse of its total, and its mean slope.
vec3 saved(uint query) {
    ${saved}
}

void save(uint query, float peak, float total) {
    ${save}
}

uvec3 own_span;

// Whether a turn matters, and whether all its scores are plain products. Row i meets the turn's row j.
#if MODE == KEYS
#define MATTERS(turn) (!skips || (span(turn).x < (block + 1u) * OWN && span(turn).z > block * OWN))
#define IS_PLAIN(turn) ((block + 1u) * OWN <= span(turn).y)
#define QUERY(turn, i, j) ((turn) * OTHER + (j))
#define KEY(turn, i, j) (block * OWN + (i))
#else
#define MATTERS(turn) true
#define IS_PLAIN(turn) (((turn) + 1u) * OTHER <= own_span.y)
#define QUERY(turn, i, j) (block * OWN + (i))
#define KEY(turn, i, j) ((turn) * OTHER + (j))
#endif

#if CAPPED
${cap}
#define SLOPE_SCALE (scale * inner_scale)
#else
#define SLOPE_SCALE scale
#endif

#if DROPS
${dropout}
#else
#define dropped(turn, i, j, x) (x)
#define WITH_GAIN(x) (x)
// What the weighted values shrink by when the peak rises, and what they are divided by in the end.
#define FOR_VALUES(shrink) (shrink)
#define DIVISOR(query, total) (total)
#endif

// Under a causal mask the last queries and the first keys have the most work, so they start first.
bool find_block() {
    if (GROUP >= BATCHES * OWN_BLOCKS) return false;
    batch = GROUP % BATCHES;
    scale = load_scale();
#if CAPPED
    inner_scale = load_inner_scale();
#endif
#if DROPS
    gain = load_gain();
#endif
    skips = may_skip();
#if MODE == KEYS
    block = GROUP / BATCHES;
    first_turn = 0u;
    end_turn = OTHER_BLOCKS;
#else
    block = OWN_BLOCKS - 1u - GROUP / BATCHES;
    own_span = span(block);
    first_turn = skips ? own_span.x / OTHER : 0u;
    end_turn = skips ? (own_span.z + OTHER - 1u) / OTHER : OTHER_BLOCKS;
#endif
    return true;
}

float modified_score(uint turn, uint i, uint j, float product) {
    uint query = QUERY(turn, i, j), key = KEY(turn, i, j);
    precise float score = (is_kept(query, key) ? product * scale : 0.0) + bias(query, key);
    return score;
}

// exp(score - peak). The difference comes first and is not fused, so that it is exact however large both are.
float below_peak(float score, float peak) {
    precise float difference = score - peak;
    return exp2(difference * LOG2_E);
}

// Where the scale is positive, a forward pass can find the peak of the bare products, and scales only that.
#define SCALE_CAN_WAIT (scale > 1e-30 && scale < 1e30)
float scaled_peak(float product) {
    precise float peak = product * scale;
    return product > NO_PEAK ? max(peak, NO_PEAK) : NO_PEAK;
}

// From a score and its weight's slope: the weight after dropout, and the score's slope.
vec2 backward(uint turn, uint i, uint j, float score, float slope) {
    vec3 row = saved(QUERY(turn, i, j));
    float weight = below_peak(score, row.x) * row.y;
    return vec2(dropped(turn, i, j, WITH_GAIN(weight)), weight * (dropped(turn, i, j, WITH_GAIN(slope)) - row.z));
}
