"""Hugging Face models on these ops: `optimize` for all of a model, `register` and `fuse_loss` for its parts."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "moe_ops.integrations.transformers needs transformers: pip install 'transformers>=5.17'", name="transformers"
    )

from ._checkpoints.adapter import save_adapter
from ._checkpoints.load import load_packed
from ._checkpoints.merged import save_merged
from ._checkpoints.save import save_packed
from ._loss.model import fuse_loss, unfuse_loss
from ._optimize import optimize, unoptimize
from ._register import register
from ._routing.blocks import record_routing, replay_routing
from ._stored import open_stored_models

__all__ = [
    "fuse_loss",
    "load_packed",
    "optimize",
    "record_routing",
    "register",
    "replay_routing",
    "save_adapter",
    "save_merged",
    "save_packed",
    "unfuse_loss",
    "unoptimize",
]

# Pickles name these, so they have addresses that outlast the layout of this package.
fuse_loss.__module__ = optimize.__module__ = register.__module__ = __name__
open_stored_models()
