"""The one door to `lowerings`, opened only when something is traced, so that eager code never imports Inductor."""

import functools
import warnings
from typing import Any


@functools.cache
def install_lowerings() -> bool:
    """Whether the lowerings and passes are in place."""
    try:
        import lowerings

        lowerings.install()
    except (ImportError, AttributeError, TypeError) as error:
        warnings.warn(
            f"moe_ops cannot attach to this release of Inductor ({error!r}). "
            "Compiled code calls the ops as they are: the results are the same, but nothing is fused into them.",
            stacklevel=2,
        )
        return False
    return True


def explain(*arguments: Any) -> Any:
    from lowerings.explain import explain

    return explain(*arguments)
