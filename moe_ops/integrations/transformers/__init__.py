"""Hugging Face models on these ops: `optimize` for all of a model, `register` and `fuse_loss` for its parts."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "moe_ops.integrations.transformers needs transformers: pip install 'transformers>=5.17'", name="transformers"
    )

from ._checkpoints.load import load_packed
from ._checkpoints.save import save_packed
from ._experts import register
from ._loss import fuse_loss, unfuse_loss
from ._optimize import optimize, unoptimize

__all__ = ["fuse_loss", "load_packed", "optimize", "register", "save_packed", "unfuse_loss", "unoptimize"]
