"""Choosing experts for tokens and rows for slots, and moving rows."""

from . import permute, route, router, top_k

__all__ = ["permute", "route", "router", "top_k"]
