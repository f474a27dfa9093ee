#version 450
// Ends a call: copies the small results that the host will read to this submission's outbox.
//
// Work     Workgroups take mirrors in turn, and their invocations stride over 16-byte vectors.
// Assumes  The table's header gives the start (y) and length (z) of the list of mirrors. A mirror is
//          its result's slot (x), and its start in the outbox (y) and length (z) in vectors.
//          The list is not empty.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

layout(local_size_x = 128) in;
layout(buffer_reference, std430, buffer_reference_align = 16) restrict buffer Vectors { uvec4 at[]; };
layout(push_constant) uniform Call { Vectors table; Vectors outbox; } call;

void main() {
    uvec4 header = call.table.at[0];
    for (uint entry = gl_WorkGroupID.x; entry < header.z; entry += gl_NumWorkGroups.x) {
        // Newer lavapipe performs uniform loads even in a run of the loop that no invocation takes.
        uvec4 mirror = call.table.at[header.y + min(entry, header.z - 1)];
        uvec4 two_addresses = call.table.at[1 + mirror.x / 2];
        Vectors result = Vectors(mirror.x % 2 == 0 ? two_addresses.xy : two_addresses.zw);
        for (uint i = gl_LocalInvocationID.x; i < mirror.z; i += gl_WorkGroupSize.x) {
            call.outbox.at[mirror.y + i] = result.at[i];
        }
    }
}
