"""`explain`: what the compiler makes of a function."""

from collections.abc import Callable
from typing import Any

from ._runtime.report import Explanation


def explain(fn: Callable[..., Any], /, *args: Any, backend: str = "moe", **kwargs: Any) -> Explanation:
    """Compile `fn`, call it once with these arguments, and report what was rewritten and which kernels run.

    `backend="inductor"` shows what plain `torch.compile` does. The backward pass is compiled but not run.
    It calls `torch.compiler.reset()`, so functions that were compiled before are compiled again at their next call.
    """
    if not callable(fn):
        raise TypeError(f"moe_ops.explain: fn must be a function or a module, got {type(fn).__name__}")
    if backend not in ("moe", "inductor"):
        raise ValueError(f"moe_ops.explain: backend must be one of 'moe', 'inductor', got {backend!r}")
    from ._lowerings.explain import explain  # type: ignore[import-not-found]

    return explain(fn, args, kwargs, backend)
