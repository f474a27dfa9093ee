#version 450
// Matrix product of float32 within TensorFloat-32's error, as two products of bfloat16 pieces.
//
// Work     As in matmul_khr.comp. The operands are cut into pieces on their way to shared memory.
// Slots    fragments, pieces   the files of those names
// Assumes  As in matmul_khr.comp, and the length of each run divides THREADS.
${extensions}
${preamble}

${tiles}
${fragments}
#define FLOAT_SLICES TILES_K
#define FLOAT_SLICE(n) (n)
${pieces}
void main() {
    if (!find_tile()) return;
    start();
    multiply_pieces();
    barrier();
    finish();
}
