"""Types, graphs, primitives and the tracer: what every other layer is written in."""
