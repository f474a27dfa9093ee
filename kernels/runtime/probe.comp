#version 450
// Asks whether a shader compiler knows the extensions behind one ability. It is compiled, never run.
//
// Slots    ability   the section to switch on
#define ${ability}

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require

#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

#ifdef INT64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif

#ifdef FLOAT64
#extension GL_EXT_shader_explicit_arithmetic_types_float64 : require
#endif

#ifdef FLOAT_ATOMICS
#extension GL_EXT_shader_atomic_float : require
#endif

#ifdef PRESERVES_NAN
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(capabilities = [4466], 4461, 32);
#endif

#ifdef ROUNDS_FLOAT16
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(capabilities = [4467], 4462, 16);
#endif

#if defined(MATRICES) || defined(BFLOAT16_MATRICES) || defined(WORKGROUP_MATRICES)
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_cooperative_matrix : require
#endif

#ifdef BFLOAT16_MATRICES
#extension GL_EXT_bfloat16 : require
#endif

#ifdef WORKGROUP_MATRICES
#extension GL_NV_cooperative_matrix2 : require
#endif

layout(local_size_x = 1) in;

void main() {}
