#version 450
// Starts a call: moves what the host wrote to this submission's inbox into the address table.
//
// Work     Invocations stride over 16-byte vectors.
// Assumes  The first word is the number of vectors, its own included.
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 128) in;
layout(buffer_reference, std430, buffer_reference_align = 16) restrict buffer Vectors { uvec4 at[]; };
layout(push_constant) uniform Call { Vectors inbox; Vectors table; } call;

void main() {
    uint count = call.inbox.at[0].x;
    for (uint i = gl_GlobalInvocationID.x; i < count; i += gl_NumWorkGroups.x * gl_WorkGroupSize.x) {
        call.table.at[i] = call.inbox.at[i];
    }
}
