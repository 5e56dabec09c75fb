"""Attaches moe_ops to Inductor, when one of its ops is first traced."""

import functools


@functools.cache
def install() -> None:
    # Imports come first: if Inductor's private interface has moved, they fail before anything is registered.
    from . import cache, compat, ops
    from .passes import hooks

    cache.install()
    ops.install()
    compat.repair_input_offsets()
    hooks.install()
