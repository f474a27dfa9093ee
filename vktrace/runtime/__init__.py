"""Devices: they hold arrays and run graphs."""
