"""Rewrites of stock PyTorch into our ops. Only `backend="moe"` applies them."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from .frame import Frame
from .nodes import name_of
from .rewrite import attempt
from .stock_floats import pin_activation, pin_logits
from .stock_layer import fuse_stock_layer
from .stock_loss import fuse_loss
from .stock_product import PRODUCTS, pin_widths, replace_product


def _calls(module: GraphModule, names: Collection[str]) -> Iterator[Node]:
    """Those that a rewrite erases meanwhile are left out."""
    return (node for node in module.graph.nodes if name_of(node) in names)


def rewrite_stock_code(root: GraphModule, inputs: Sequence[Any] = ()) -> None:
    """Rewrite `root` and the graphs nested in it, such as checkpointed regions."""
    frame = Frame(root, inputs)
    for module in frame.modules:
        products = list(_calls(module, PRODUCTS))
        for node in products:
            pin_widths(node, frame)
            pin_activation(node)
        # Whole layers come first, and then the products that are left.
        for node in _calls(module, ("sort", "argsort") if products else ()):
            attempt("stock expert layer", functools.partial(fuse_stock_layer, frame=frame), node)
        for node in _calls(module, PRODUCTS):
            attempt(PRODUCTS[name_of(node) or ""], functools.partial(replace_product, frame=frame), node)
        for node in _calls(module, ("cross_entropy", "nll_loss")):
            pin_logits(node)
            attempt("F.cross_entropy of a linear head", functools.partial(fuse_loss, frame=frame), node)
        module.recompile()
