"""Attaches moe_ops to Inductor, when one of its ops is first traced.

Modules that use private interfaces are imported under the guard, and before they register anything.
"""

import functools

from moe_ops._runtime.guard import guarded


@functools.cache
@guarded("its repair of in-place writes", lambda: False)
def install_repairs() -> bool:
    from . import offsets

    offsets.install()
    return True


@functools.cache
@guarded("its cache keys", lambda: False)
def install_cache_keys() -> bool:
    from . import cache

    cache.install()
    return True


@guarded("its lowerings and passes", lambda: False)
def _install_fusions() -> bool:
    from . import ops
    from .passes import hooks

    ops.install()
    hooks.install()
    return True


def install() -> bool:
    """Whether the lowerings and passes are in place. Code that only calls the ops needs the first two parts as well."""
    install_repairs()
    return install_cache_keys() and _install_fusions()
