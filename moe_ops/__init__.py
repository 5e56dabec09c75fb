"""Mixture-of-Experts operators that live inside PyTorch's compiler.

Sizes: `T` tokens, `k` experts per token, `E` experts, `R` permuted rows, `H` hidden, `I` intermediate, `V` vocabulary.
A *slot* is one (token, choice) pair, numbered `token * k + choice`.
"""

import importlib
from typing import Any

from . import nn
from ._explain import explain
from ._functions import (
    Routing,
    TokenStats,
    experts,
    grouped_mm,
    grouped_mm_wgrad_,
    linear_cross_entropy,
    permute,
    permute_probs,
    quantize,
    route,
    route_mask,
    scaled_grouped_mm,
    sort_chunks,
    token_logprobs,
    unpermute,
)

__version__ = "0.1.0"

__all__ = [
    "Routing",
    "TokenStats",
    "experts",
    "explain",
    "grouped_mm",
    "grouped_mm_wgrad_",
    "linear_cross_entropy",
    "nn",
    "permute",
    "permute_probs",
    "quantize",
    "route",
    "route_mask",
    "scaled_grouped_mm",
    "sort_chunks",
    "token_logprobs",
    "unpermute",
]


def __getattr__(name: str) -> Any:
    """`parallel` loads on first use, because DTensor takes seconds to import."""
    if name == "parallel":
        return importlib.import_module(".parallel", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
