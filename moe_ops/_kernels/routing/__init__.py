"""Choosing experts, sorting slots by expert, moving rows, and the work lists of the grouped products."""

from . import chunks, permute, route, router, top_k, unpermute

__all__ = ["chunks", "permute", "route", "router", "top_k", "unpermute"]
