#version 450
// Flash attention and its gradients on VK_NV_cooperative_matrix2. The scores never leave the registers.
//
// Work     One workgroup per block, held as matrices; see attention.glsl.
// Slots    tensors     the arguments that load or store each array's block
//          nearest_*   prepares `x` for a conversion that might otherwise truncate it
${extensions}
${preamble}

${attention}
${tensors}

#define Left(columns) coopmat<${half}, gl_ScopeWorkgroup, OWN, columns, gl_MatrixUseA>
#define Right(rows, columns) coopmat<${half}, gl_ScopeWorkgroup, rows, columns, gl_MatrixUseB>
#define Totals(T, columns) coopmat<T, gl_ScopeWorkgroup, OWN, columns, gl_MatrixUseAccumulator>
#define Scores Totals(float, OTHER)
#define Rows Totals(float, WIDTH)
#define AT const in uint i, const in uint j
const int EACH_ROW = gl_CooperativeMatrixReduceRowNV;

float modified(AT, const in float product, const in uint turn) { return modified_score(turn, i, j, product); }

float nearest_half(AT, const in float x) { return ${nearest_half}; }
float nearest_result(AT, const in float x) { return ${nearest_result}; }

Left(OTHER) as_operand(Scores numbers) {
    coopMatPerElementNV(numbers, numbers, nearest_half);
    return Left(OTHER)(numbers);
}

Totals(${result}, WIDTH) as_result(Rows numbers) {
    coopMatPerElementNV(numbers, numbers, nearest_result);
    return Totals(${result}, WIDTH)(numbers);
}

Scores scores_of(Left(WIDTH) own0, uint turn) {
    Right(WIDTH, OTHER) other0;
    coopMatLoadTensorNV(other0, OTHER0_TRANSPOSED);
    Scores scores = coopMatMulAdd(own0, other0, Scores(0.0));
    if (IS_PLAIN(turn)) return scores * scale;
    coopMatPerElementNV(scores, scores, modified, turn);
    return scores;
}

#if MODE == FORWARD
float larger(const in float x, const in float y) { return max(x, y); }
float sum(const in float x, const in float y) { return x + y; }
float either(const in float x, const in float y) { return x; }
float each_larger(AT, const in float x, const in float y) { return max(x, y); }
float each_power(AT, const in float x) { return exp2(x); }
float each_save(AT, const in float peak, const in float total) {
    if (j == 0u) save(block * OWN + i, peak, total);
    return peak;
}

void main() {
    if (!find_block()) return;
    Left(WIDTH) queries;
    coopMatLoadTensorNV(queries, OWN0);
    Rows mixed = Rows(0.0), factors;
    // A number for each row is a matrix that repeats it along the row.
    Scores peaks = Scores(NO_PEAK), totals = Scores(0.0);
    [[dont_unroll]] for (uint turn = first_turn; turn < end_turn; turn++) {
        Scores scores = scores_of(queries, turn), found, shrink;
        coopMatReduceNV(found, scores, EACH_ROW, larger);
        coopMatPerElementNV(found, found, each_larger, peaks);
        coopMatPerElementNV(shrink, peaks - found, each_power);
        peaks = found;
        coopMatPerElementNV(scores, scores - peaks, each_power);
        coopMatReduceNV(found, scores, EACH_ROW, sum);
        totals = totals * shrink + found;
        coopMatReduceNV(factors, shrink, EACH_ROW, either);
        Right(OTHER, WIDTH) values;
        coopMatLoadTensorNV(values, OTHER1);
        mixed = coopMatMulAdd(as_operand(scores), values, mixed * factors);
    }
    coopMatReduceNV(factors, totals, EACH_ROW, either);
    STORE0(as_result(mixed / factors))
    coopMatPerElementNV(peaks, peaks, each_save, totals);
}
#else
float each_weight(AT, const in float score, const in uint turn) { return backward(turn, i, j, score, 0.0).x; }
float each_slope(AT, const in float slope, const in float weight, const in uint turn) {
    return weight * (slope - saved(QUERY(turn, i, j)).z);
}
float each_kept(AT, const in float slope, const in uint turn) {
    return is_kept(QUERY(turn, i, j), KEY(turn, i, j)) ? slope : 0.0;
}

void main() {
    if (!find_block()) return;
    Left(WIDTH) own0, own1;
    coopMatLoadTensorNV(own0, OWN0);
    coopMatLoadTensorNV(own1, OWN1);
    Rows result0 = Rows(0.0), result1 = Rows(0.0);
    [[dont_unroll]] for (uint turn = first_turn; turn < end_turn; turn++) {
        if (!MATTERS(turn)) continue;
        Scores weights;
        coopMatPerElementNV(weights, scores_of(own0, turn), each_weight, turn);
        Right(OTHER, WIDTH) other;
#if MODE == KEYS
        coopMatLoadTensorNV(other, OTHER1);
        result1 = coopMatMulAdd(as_operand(weights), other, result1);
#endif
        Right(WIDTH, OTHER) other1;
        coopMatLoadTensorNV(other1, OTHER1_TRANSPOSED);
        Scores slopes = coopMatMulAdd(own1, other1, Scores(0.0));
        coopMatPerElementNV(slopes, slopes, each_slope, weights, turn);
        if (!IS_PLAIN(turn)) coopMatPerElementNV(slopes, slopes, each_kept, turn);
        coopMatLoadTensorNV(other, OTHER0);
        result0 = coopMatMulAdd(as_operand(slopes), other, result0);
    }
    STORE0(as_result(result0 * SLOPE_SCALE))
#if MODE == KEYS
    coopMatPerElementNV(result1, result1, nearest_half);
    STORE1(Totals(${half}, WIDTH)(result1))
#endif
}
#endif
