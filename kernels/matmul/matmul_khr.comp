#version 450
// Matrix product of 16-bit floats on VK_KHR_cooperative_matrix, accumulating in float32.
//
// Work     One workgroup per tile. Slices of both operands pass through shared memory.
// Slots    fragments, halves   the files of those names
// Assumes  Full subgroups of SUBGROUP invocations. All tile and fragment sizes are multiples of 8.
${extensions}
${preamble}

${tiles}
${fragments}
#define HALF_SLICES TILES_K
#define HALF_SLICE(n) (n)
#define BEFORE_SLICE(n)
${halves}
void main() {
    if (!find_tile()) return;
    start();
    fetch(0u);
    multiply_halves();
    barrier();
    finish();
}
