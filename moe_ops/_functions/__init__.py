"""The Python functions: keyword arguments and named results over `torch.ops.moe`."""

from .. import _ops  # noqa: F401  (defines torch.ops.moe)
from . import head, layer, routing
from .head import *  # noqa: F403
from .layer import *  # noqa: F403
from .routing import *  # noqa: F403

__all__: list[str] = []
__all__ += head.__all__
__all__ += layer.__all__
__all__ += routing.__all__
