"""Hugging Face models on these ops: `register` for their experts, `fuse_loss` for their loss."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "moe_ops.integrations.transformers needs transformers: pip install 'transformers>=5.17'", name="transformers"
    )

from ._experts import register
from ._loss import fuse_loss, unfuse_loss

__all__ = ["fuse_loss", "register", "unfuse_loss"]
