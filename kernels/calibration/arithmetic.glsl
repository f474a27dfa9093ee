// MULTIPLY_ADDS in each invocation, in eight chains that do not wait for each other.
// `in1` holds two ones, which the driver cannot know, so that it computes every step.

void main() {
    uint place = gl_GlobalInvocationID.x;
    vec4 factor = vec4(in1[0]), term = vec4(in1[1]);
    vec4 low = in0[place] * vec4(1, 2, 3, 4), high = in0[place] * vec4(5, 6, 7, 8);
#define STEP low = fma(low, factor, term); high = fma(high, factor, term);
#define FOUR_STEPS STEP STEP STEP STEP
    for (uint turn = 0u; turn < MULTIPLY_ADDS / 128u; turn++) {
        FOUR_STEPS FOUR_STEPS FOUR_STEPS FOUR_STEPS
    }
    out0[place] = dot(low + high, vec4(1));
}
