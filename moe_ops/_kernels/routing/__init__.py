"""Choosing experts, sorting slots by expert, moving rows, and the work lists of the grouped products."""

from . import chunks, fetch, permute, route, router, top_k, unpermute

__all__ = ["chunks", "fetch", "permute", "route", "router", "top_k", "unpermute"]
