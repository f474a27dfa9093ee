"""The template for work on all pairs of two sets: distances, forces and kernels."""
