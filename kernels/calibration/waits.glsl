// WAITS times, a workgroup loads one piece of `in1`, and waits for it as a product does for a slice.

void main() {
    uint piece = gl_WorkGroupID.x, arrived = 0u;
    for (uint turn = 0u; turn < WAITS; turn++) {
        float value = in1[piece % in1_shape[0] * in1_shape[1] + gl_LocalInvocationID.x];
        // This is always 1, but the next load's address depends on it.
        uint one = uint(abs(value) < 100.0);
        piece += one * gl_NumWorkGroups.x;
        arrived += one;
        barrier();
    }
    out0[gl_GlobalInvocationID.x] = in0[gl_GlobalInvocationID.x] + float(arrived);
}
