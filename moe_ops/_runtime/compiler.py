"""The one door to `lowerings`, opened only when something is traced, so that eager code never imports Inductor."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def install_lowerings() -> bool:
    """Whether the lowerings and passes are in place."""
    from .._lowerings.install import install  # type: ignore[import-not-found]

    return install()


def repairs_offsets() -> bool:
    """Whether an op may write to a view in compiled code: see `lowerings/offsets.py`."""
    from .._lowerings.install import install_repairs

    return install_repairs()


def keys_float_guards() -> bool:
    """Whether an op may compare a float that a graph holds as a variable: see `lowerings/cache.py`."""
    from .._lowerings.install import install_cache_keys

    return install_cache_keys()


def explain(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], backend: str) -> Any:
    from .._lowerings.explain import explain  # type: ignore[import-not-found]

    return explain(function, args, kwargs, backend)
