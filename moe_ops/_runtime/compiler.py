"""Attaches `lowerings` to Inductor when one of our ops is first traced, so that eager code never imports Inductor."""

import functools
import importlib

from .guard import guarded


def _install(*names: str) -> bool:
    """The modules use private interfaces, so all are imported before any registers anything."""
    for module in [importlib.import_module(f"moe_ops._lowerings.{name}") for name in names]:
        module.install()
    return True


@functools.cache
@guarded("its repair of in-place writes", lambda: False)
def repairs_offsets() -> bool:
    """Whether an op may write to a view in compiled code."""
    return _install("offsets")


@functools.cache
@guarded("its cache keys", lambda: False)
def keys_float_guards() -> bool:
    """Whether an op may compare a float that a graph holds as a variable."""
    return _install("cache")


@functools.cache
@guarded("its lowerings and passes", lambda: False)
def install_lowerings() -> bool:
    """Whether the lowerings and passes are in place. Code that only calls the ops needs the other two parts as well."""
    repairs_offsets()
    return keys_float_guards() and _install("ops", "passes.hooks")
