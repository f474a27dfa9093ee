"""Twelve programs that no change of the compiler was made for. One that guides a change leaves this set."""
