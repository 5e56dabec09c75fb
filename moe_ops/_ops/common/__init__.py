"""How ops are declared, checked and called, whatever their family."""

from . import external

__all__ = ["external"]
