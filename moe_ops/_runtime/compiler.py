"""The one door to `lowerings`, opened only when something is traced, so that eager code never imports Inductor."""

import functools
from typing import Any

from .compat import INTERFACE_ERRORS, warn_of_fallback


@functools.cache
def install_lowerings() -> bool:
    """Whether the lowerings and passes are in place."""
    try:
        from .._lowerings.install import install  # type: ignore[import-not-found]

        install()
    except INTERFACE_ERRORS as error:
        warn_of_fallback(error)
        return False
    return True


def explain(*arguments: Any) -> Any:
    from .._lowerings.explain import explain  # type: ignore[import-not-found]

    return explain(*arguments)
