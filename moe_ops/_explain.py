"""`explain`: what the compiler makes of a function."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ._runtime import compiler


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Printing it gives a short report."""

    rewrites: list[str]
    # Patterns that were found and left alone, each with the reason.
    declined: list[str]
    # Launches in order: our kernels as `moe_ops.<kernel>`, Inductor's by its names, whole ops as `torch.ops.<op>`.
    forward: list[str]
    backward: list[str]
    # Each kernel that was chosen, with its tiles and the reason.
    choices: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        sections = {
            "Rewritten": self.rewrites or ["nothing"],
            "Left alone": self.declined,
            "Forward runs": textwrap.wrap(", ".join(self.forward), 100) or ["no kernel"],
            "Backward runs": textwrap.wrap(", ".join(self.backward), 100),
            "Kernels chosen": self.choices,
        }
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines)


def explain(fn: Callable[..., Any], /, *args: Any, backend: str = "moe", **kwargs: Any) -> Explanation:
    """Compile `fn`, call it once with these arguments, and report what was rewritten and which kernels run.

    `backend="inductor"` shows what plain `torch.compile` does. The backward pass is compiled but not run.
    It calls `torch.compiler.reset()`, so functions that were compiled before are compiled again at their next call.
    """
    if not callable(fn):
        raise TypeError(f"moe_ops.explain: fn must be a function or a module, got {type(fn).__name__}")
    if backend not in ("moe", "inductor"):
        raise ValueError(f"moe_ops.explain: backend must be one of 'moe', 'inductor', got {backend!r}")
    return compiler.explain(fn, args, kwargs, backend)
