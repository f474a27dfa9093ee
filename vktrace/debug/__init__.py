"""Looking inside compiled functions: printing, and checks for NaN and for indices out of range."""

from vktrace.debug._checks import NanError, check_indices, check_nans
from vktrace.debug._printing import callback, print

__all__ = ["NanError", "callback", "check_indices", "check_nans", "print"]
