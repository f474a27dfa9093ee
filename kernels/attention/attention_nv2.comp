#version 450
// Flash attention and its gradients on VK_NV_cooperative_matrix2. The scores never leave the registers.
//
// Work     One workgroup per block, held as matrices; see attention.glsl.
//          With IN_PIECES, each operand is two matrices; see in_pieces.py.
// Slots    tensors     macros that load or store each array's block
//          nearest_*   prepares `x` for a conversion that might otherwise truncate it
${extensions}
${preamble}

${attention}
${tensors}

#define IN_PIECES ${in_pieces}
#define LeftPiece(columns) coopmat<${half}, gl_ScopeWorkgroup, OWN, columns, gl_MatrixUseA>
#define RightPiece(rows, columns) coopmat<${half}, gl_ScopeWorkgroup, rows, columns, gl_MatrixUseB>
#if IN_PIECES
#define Left(columns) LeftPiece(columns)[2]
#define Right(rows, columns) RightPiece(rows, columns)[2]
#define PIECE(matrix, number) matrix[number]
#define MULTIPLY_ADD(left, right, totals) coopMatMulAdd(left[1], right[1], coopMatMulAdd(left[0], right[0], totals))
#else
#define Left LeftPiece
#define Right RightPiece
#define PIECE(matrix, number) matrix
#define MULTIPLY_ADD coopMatMulAdd
#endif
#define Totals(T, columns) coopmat<T, gl_ScopeWorkgroup, OWN, columns, gl_MatrixUseAccumulator>
#define Scores Totals(float, OTHER)
#define Rows Totals(float, WIDTH)
#define AT const in uint i, const in uint j
const int EACH_ROW = gl_CooperativeMatrixReduceRowNV;

float modified(AT, const in float product, const in uint turn) { return modified_score(turn, i, j, product); }

float nearest_half(AT, const in float x) { return ${nearest_half}; }
float nearest_result(AT, const in float x) { return ${nearest_result}; }

#if IN_PIECES
float first_piece(AT, const in float x) { return np_first_piece(x, MODE != KEYS); }
float second_piece(AT, const in float x, const in float first) { return np_second_piece(x, first, MODE != KEYS); }

Left(OTHER) as_operand(Scores numbers) {
    Scores firsts;
    coopMatPerElementNV(firsts, numbers, first_piece);
    coopMatPerElementNV(numbers, numbers, second_piece, firsts);
    Left(OTHER) pieces;
    pieces[0] = LeftPiece(OTHER)(firsts);
    pieces[1] = LeftPiece(OTHER)(numbers);
    return pieces;
}
#else
Left(OTHER) as_operand(Scores numbers) {
    coopMatPerElementNV(numbers, numbers, nearest_half);
    return Left(OTHER)(numbers);
}
#endif

Totals(${result}, WIDTH) as_result(Rows numbers) {
    coopMatPerElementNV(numbers, numbers, nearest_result);
    return Totals(${result}, WIDTH)(numbers);
}

#if CAPPED
float each_capped(AT, const in float product, const in uint turn) { return capped(turn, i, j, product); }
float each_before_cap(AT, const in float slope, const in float result, const in uint turn) {
    return slope_before_cap(turn, i, j, result, slope);
}
#endif

#if DROPS
float each_dropped(AT, const in float weight, const in uint turn) {
    return dropped(turn, i, j, MODE == FORWARD ? weight : WITH_GAIN(weight));
}
float each_for_values(AT, const in float shrink) { return FOR_VALUES(shrink); }
float each_divisor(AT, const in float total) { return DIVISOR(block * OWN + i, total); }
#endif

Left(OTHER) after_dropout(Scores weights, uint turn) {
#if DROPS
    coopMatPerElementNV(weights, weights, each_dropped, turn);
#endif
    return as_operand(weights);
}

Scores products_of(Left(WIDTH) own0, uint turn) {
    Right(WIDTH, OTHER) other0;
    LOAD_OTHER0_TRANSPOSED(other0)
    Scores products = MULTIPLY_ADD(own0, other0, Scores(0.0));
#if CAPPED
    coopMatPerElementNV(products, products, each_capped, turn);
#endif
    return products;
}

#if MODE == FORWARD
float larger(const in float x, const in float y) { return max(x, y); }
float sum(const in float x, const in float y) { return x + y; }
float either(const in float x, const in float y) { return x; }
float each_larger(AT, const in float x, const in float y) { return max(x, y); }
float each_weight(AT, const in float x, const in float peak, const in float factor) {
    precise float difference = x - peak;
    return exp2(difference * factor);
}
float each_scaled(AT, const in float peak) { return scaled_peak(peak); }
float each_save(AT, const in float peak, const in float total) {
    if (j == 0u) save(block * OWN + i, peak, total);
    return peak;
}

Left(WIDTH) queries;
Rows mixed, factors;
// A number for each row is a matrix that repeats it along the row.
Scores peaks, totals;

Scores scores_of(uint turn, const bool is_plain) {
    Scores scores = products_of(queries, turn);
    if (!is_plain) coopMatPerElementNV(scores, scores, modified, turn);
    return scores;
}

// Adds a turn's weighted values, and returns the weights.
Scores mix_in(uint turn, Scores scores, float factor) {
    coopMatPerElementNV(scores, scores, each_weight, peaks, factor);
    Right(OTHER, WIDTH) values;
    LOAD_OTHER1(values)
    Left(OTHER) weights = after_dropout(scores, turn);
    mixed = MULTIPLY_ADD(weights, values, mixed);
    return scores;
}

// Plain turns come first, and their peak is one of bare products.
// A pair of turns shares one peak, and so one rescaling of what came before.
void attend(uint turn, const bool is_plain, const bool is_pair) {
    Scores first = scores_of(turn, is_plain), second, found = first, shrink;
    float factor = is_plain ? scale * LOG2_E : LOG2_E;
    if (is_pair) {
        second = scores_of(turn + 1u, is_plain);
        coopMatPerElementNV(found, first, each_larger, second);
    }
    coopMatReduceNV(found, found, EACH_ROW, larger);
    coopMatPerElementNV(found, found, each_larger, peaks);
    coopMatPerElementNV(shrink, peaks, each_weight, found, factor);
    peaks = found;
    coopMatReduceNV(factors, shrink, EACH_ROW, either);
#if DROPS
    coopMatPerElementNV(factors, factors, each_for_values);
#endif
    mixed = mixed * factors;
    Scores weights = mix_in(turn, first, factor);
    if (is_pair) weights = weights + mix_in(turn + 1u, second, factor);
    coopMatReduceNV(found, weights, EACH_ROW, sum);
    totals = totals * shrink + found;
}

void main() {
    if (!find_block()) return;
    LOAD_OWN0(queries)
    mixed = Rows(0.0);
    peaks = Scores(NO_PEAK);
    totals = Scores(0.0);
    uint plain_turns = SCALE_CAN_WAIT ? max(min(own_span.y / OTHER, end_turn), first_turn) - first_turn : 0u;
    uint first_modified = first_turn + plain_turns / 2u * 2u;
    [[dont_unroll]] for (uint turn = first_turn; turn < first_modified; turn += 2u) attend(turn, true, true);
    if (first_modified > first_turn) coopMatPerElementNV(peaks, peaks, each_scaled);
    [[dont_unroll]] for (uint turn = first_modified; turn < end_turn; turn++) attend(turn, false, false);
    coopMatReduceNV(factors, totals, EACH_ROW, either);
#if DROPS
    coopMatPerElementNV(factors, factors, each_divisor);
#endif
    STORE0(as_result(DIVIDES ? mixed / factors : mixed))
    coopMatPerElementNV(peaks, peaks, each_save, totals);
}
#else
float each_weight(AT, const in float score, const in uint turn) {
    vec3 row = saved(QUERY(turn, i, j));
    return below_peak(score, row.x) * row.y;
}
float each_slope(AT, const in float slope, const in float weight, const in uint turn) {
    return weight * (dropped(turn, i, j, WITH_GAIN(slope)) - saved(QUERY(turn, i, j)).z);
}
float each_kept(AT, const in float slope, const in uint turn) {
    return is_kept(QUERY(turn, i, j), KEY(turn, i, j)) ? slope : 0.0;
}

void main() {
    if (!find_block()) return;
    Left(WIDTH) own0, own1;
    LOAD_OWN0(own0)
    LOAD_OWN1(own1)
    Rows result0 = Rows(0.0), result1 = Rows(0.0);
    [[dont_unroll]] for (uint turn = first_turn; turn < end_turn; turn++) {
        if (!MATTERS(turn)) continue;
        Scores weights = products_of(own0, turn);
#if CAPPED
        Scores tanhs = weights;
#endif
        if (IS_PLAIN(turn)) weights = weights * scale;
        else coopMatPerElementNV(weights, weights, modified, turn);
        coopMatPerElementNV(weights, weights, each_weight, turn);
        Left(OTHER) left;
        Right(OTHER, WIDTH) other;
#if MODE == KEYS
        LOAD_OTHER1(other)
        left = after_dropout(weights, turn);
        result1 = MULTIPLY_ADD(left, other, result1);
#endif
        Right(WIDTH, OTHER) other1;
        LOAD_OTHER1_TRANSPOSED(other1)
        Scores slopes = MULTIPLY_ADD(own1, other1, Scores(0.0));
        coopMatPerElementNV(slopes, slopes, each_slope, weights, turn);
        if (!IS_PLAIN(turn)) coopMatPerElementNV(slopes, slopes, each_kept, turn);
#if CAPPED
        coopMatPerElementNV(slopes, slopes, each_before_cap, tanhs, turn);
#endif
        LOAD_OTHER0(other)
        left = as_operand(slopes);
        result0 = MULTIPLY_ADD(left, other, result0);
    }
    STORE0(as_result(result0 * SLOPE_SCALE))
#if MODE == KEYS && IN_PIECES
    STORE1(result1)
#elif MODE == KEYS
    coopMatPerElementNV(result1, result1, nearest_half);
    STORE1(Totals(${half}, WIDTH)(result1))
#endif
}
#endif
