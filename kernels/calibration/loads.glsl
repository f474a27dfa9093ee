// LOADS in each invocation, with which every workgroup passes over `in1` again and again.
// `in2` holds the workgroup's size. The driver cannot know it, and so cannot keep `in1` in registers.

void main() {
    const uint QUARTER = in1_size / 4u;
    uint place = gl_GlobalInvocationID.x, at = gl_LocalInvocationID.x, stride = in2[0];
    vec4 totals = vec4(0);
    for (uint turn = 0u; turn < LOADS / 4u; turn++) {
        totals += vec4(in1[at], in1[at + QUARTER], in1[at + 2u * QUARTER], in1[at + 3u * QUARTER]);
        at = at + stride < QUARTER ? at + stride : gl_LocalInvocationID.x;
    }
    out0[place] = in0[place] + dot(totals, vec4(1));
}
