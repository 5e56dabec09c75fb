"""Mixture-of-Experts operators that live inside PyTorch's compiler.

Sizes: `T` tokens, `k` experts per token, `E` experts, `R` permuted rows, `H` hidden, `I` intermediate, `V` vocabulary.
A *slot* is one (token, choice) pair, numbered `token * k + choice`.
"""

import importlib
from typing import Any

from . import _functions, _stored, nn  # noqa: F401  (`_stored` registers its translations)
from ._explain import explain
from ._functions import *  # noqa: F403
from ._runtime.invariance import batch_invariant

__version__ = "0.2.0"

__all__ = ["batch_invariant", "explain", "nn"]
__all__ += _functions.__all__


def __getattr__(name: str) -> Any:
    """`parallel` loads on first use, because DTensor takes seconds to import."""
    if name == "parallel":
        return importlib.import_module(".parallel", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
