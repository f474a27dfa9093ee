#version 450
// A whole loop, with the loops and branches inside it. No example reads another, so none waits for another.
//
// Work     A TEAM of invocations per example: a single one, or a workgroup. An array that belongs to no
//          example, such as a counter, is computed by all of them.
// Slots    registers, shared   the example's share of the carry and of the stages
//          body                the loop, and the stores of its results
//          load, save          move the carries from and to SAVED
// Limits   A loop that could outlast the watchdog burns fuel in each step. An example that runs out saves
//          the carries of all such LOOPS. In the next dispatch it takes its current steps again from their
//          start, and each inner loop goes on from where it was, so nothing else needs saving.
#if ${shuffles}
#extension GL_KHR_shader_subgroup_shuffle : require
#define THREAD (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
#else
#define THREAD gl_LocalInvocationID.x
#endif
${preamble}

#define TEAM ${team}
#define LOOPS ${loops}
const uint THREADS = ${threads};
const uint EXAMPLES = ${examples};
layout(local_size_x = THREADS) in;

${shared}
${registers}

#if LOOPS
#define SAVED(word) UpdateWord(${saved}).at[(word) * EXAMPLES + example]
const uint FRESH = 0u, INTERRUPTED = 1u, FINISHED = 2u;
const uint FUEL[LOOPS] = uint[](${fuel});
uint fuel = ${tank}u;
// For each loop: 0 before it begins, and then more. A counted one is in the step of that number.
uint steps[LOOPS];

void load(uint example, uint thread) {
    ${load}
}

void save(uint example, uint thread) {
    ${save}
}
#endif

// Whether it reached the end.
bool run(uint example, uint thread) {
    ${body}
    return true;
}

void main() {
    uint example = (GROUP * THREADS + THREAD) / TEAM, thread = THREAD % TEAM;
#if TEAM > 1
    example = GROUP;
#endif
    if (example >= EXAMPLES) return;
#if LOOPS
    uint status = SAVED(0u);
    if (status == FINISHED) return;
    [[unroll]] for (uint i = 0u; i < LOOPS; i++) steps[i] = SAVED(1u + i);
    if (status == INTERRUPTED) load(example, thread);
#if TEAM > 1
    barrier();
#endif
    bool is_finished = run(example, thread);
    if (!is_finished) save(example, thread);
    if (thread != 0u) return;
    SAVED(0u) = is_finished ? FINISHED : INTERRUPTED;
    [[unroll]] for (uint i = 0u; i < LOOPS; i++) SAVED(1u + i) = steps[i];
#else
    run(example, thread);
#endif
}
