"""The one door to `lowerings`, opened only when something is traced, so that eager code never imports Inductor."""

import functools
import warnings
from typing import Any

# What Python raises when a private name or signature is no longer what it was.
INTERFACE_ERRORS = (ImportError, AttributeError, TypeError)
_warned = False


def warn_of_fallback(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"moe_ops cannot attach to this release of Inductor ({error!r}). "
            "Compiled code calls the ops as they are: the results are the same, but nothing is fused into them.",
            stacklevel=2,
        )


@functools.cache
def install_lowerings() -> bool:
    """Whether the lowerings and passes are in place."""
    try:
        import lowerings

        lowerings.install()
    except INTERFACE_ERRORS as error:
        warn_of_fallback(error)
        return False
    return True


def explain(*arguments: Any) -> Any:
    from lowerings.explain import explain

    return explain(*arguments)
