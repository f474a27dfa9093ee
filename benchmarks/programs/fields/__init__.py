"""Twelve programs of other fields, written with no regard to what vktrace does well."""
