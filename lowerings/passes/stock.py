"""Rewrites of stock PyTorch into our ops. Only `backend="moe"` applies them."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from .frame import Frame
from .nodes import name_of
from .rewrite import attempt
from .stock_floats import pin_activation, pin_logits
from .stock_layer import fuse_stock_layer
from .stock_loss import fuse_loss
from .stock_product import PRODUCTS, pin_widths, replace_product


def rewrite_stock_code(root: GraphModule, inputs: Sequence[Any] = ()) -> None:
    """Rewrite `root` and the graphs nested in it, such as checkpointed regions."""
    frame = Frame(root, inputs)
    for module in frame.modules:
        has_products = any(name_of(node) in PRODUCTS for node in module.graph.nodes)
        # Whole layers come first, and then the products that are left.
        for names, rewrite in (
            (PRODUCTS, pin_widths),
            (PRODUCTS, pin_activation),
            (("sort", "argsort") if has_products else (), fuse_stock_layer),
            (PRODUCTS, replace_product),
            (("cross_entropy", "nll_loss"), pin_logits),
            (("cross_entropy", "nll_loss"), fuse_loss),
        ):
            for node in module.graph.nodes:
                if name_of(node) in names:
                    attempt(functools.partial(rewrite, frame=frame), node)
        module.recompile()
