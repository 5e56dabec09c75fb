"""Choosing experts, sorting slots by expert, moving rows, and the work lists of the grouped products."""

from . import chunks, permute, projection, route, top_k, unpermute

__all__ = ["chunks", "permute", "projection", "route", "top_k", "unpermute"]
