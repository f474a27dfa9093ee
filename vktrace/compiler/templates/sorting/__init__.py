"""Sorting, and selecting the few positions of an order that a program reads."""
