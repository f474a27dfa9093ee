"""GLSL templates and the GLSL maths library, shipped as `vktrace.kernels`."""
