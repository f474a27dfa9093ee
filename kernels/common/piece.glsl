// This dispatch is one piece of a grid, laid out along x. The code below sees the whole grid.
const uvec3 WHOLE_GRID = uvec3(${x}u, ${y}u, ${z}u);

uvec3 place_in_whole_grid() {
    uint number = ${first} + gl_WorkGroupID.x, line = number / WHOLE_GRID.x;
    // Other code counts on the driver not foreseeing that z is zero.
    return uvec3(number % WHOLE_GRID.x, line % WHOLE_GRID.y, line / WHOLE_GRID.y + gl_WorkGroupID.z);
}

#define gl_NumWorkGroups WHOLE_GRID
#define gl_WorkGroupID place_in_whole_grid()
#define gl_GlobalInvocationID (gl_WorkGroupID * gl_WorkGroupSize + gl_LocalInvocationID)
