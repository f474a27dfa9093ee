"""Twelve programs that the compiler was not tuned for. One that guides tuning must leave this set."""
