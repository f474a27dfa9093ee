// Folds a few short arrays to single numbers, before a kernel's own work. Every workgroup does so for itself.
//
// Work     TOTAL_LANES lanes fold a share each, and one invocation merges those. The order does not depend on
//          the size of the workgroup, so all kernels that need a number agree on it to the last bit.
// Slots    shared   an array for the lanes of each fold, and one for each result
//          shares   folds the share of one lane
//          merge    merges the shares and finishes the results, which the first workgroup may also store
// Assumes  Every invocation calls it.
const uint TOTAL_LANES = ${lanes};
${shared}

void fold_totals() {
    for (uint lane = gl_LocalInvocationID.x; lane < TOTAL_LANES; lane += THREADS) {
        ${shares}
    }
    barrier();
    if (gl_LocalInvocationID.x == 0u) {
        ${merge}
    }
    barrier();
}
