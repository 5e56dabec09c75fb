"""Functions that Dynamo runs while it traces. They stand apart because their decorator imports Dynamo."""

import torch

from .compat import warn_of_fallback


@torch.compiler.assume_constant_result
def warn_while_tracing(function: str) -> None:
    """A traced warning would break the graph."""
    warn_of_fallback(f"what {function} uses has changed")


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced, this would be true in every compilation on torch 2.11."""
    return torch.compiler.is_exporting()
