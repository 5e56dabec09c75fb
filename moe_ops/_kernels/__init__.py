"""Triton kernels, each beside the *program* that launches it through a `Runner`.

Each family loads at its first use, because that imports Triton.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import gemm, head, layer, parallel, quant, routing

__all__ = ["gemm", "head", "layer", "parallel", "quant", "routing"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
