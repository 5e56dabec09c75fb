"""Sorting slots by expert, moving rows, and the work lists of the grouped products."""

from . import chunks, permute, route, unpermute

__all__ = ["chunks", "permute", "route", "unpermute"]
