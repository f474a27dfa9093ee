"""Transformations. Each traces its function to a closed graph, then interprets that graph."""
