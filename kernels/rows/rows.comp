#version 450
// A kernel of nothing but the row reductions in rows.glsl.
//
// Work     Each workgroup takes BANDS_PER_GROUP bands.
#if ${shuffles}
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
${preamble}

const uint THREADS = ${threads};
layout(local_size_x = THREADS) in;

${shared}
${totals}
${rows}
void main() {
    ${fold_totals}process_bands(GROUP * BANDS_PER_GROUP);
}
