"""The Python functions: keyword arguments and named results over `torch.ops.moe`."""

import torch

from .. import _ops  # noqa: F401  (defines torch.ops.moe)
from .._runtime.compat import register_tuples
from . import head, layer, routing
from .head import *  # noqa: F403
from .layer import *  # noqa: F403
from .routing import *  # noqa: F403

__all__: list[str] = []
__all__ += head.__all__
__all__ += layer.__all__
__all__ += routing.__all__

register_tuples(layer.LoRA, routing.Routing, head.TokenStats, head.TokenScores)
# A saved program holds its example inputs.
torch.serialization.add_safe_globals([layer.LoRA, layer.QuantizedWeight, routing.Routing])
