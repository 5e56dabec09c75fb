"""Rewrites a stock grouped product into `grouped_mm`."""

import torch
from torch.fx import Node

from moe_ops._ops.common.checks import FLOATS
from moe_ops._ops.common.library import pin

from .frame import VARYING, Frame
from .layer import Product
from .nodes import bind, is_tensor, static_int, symbols_of, value_of
from .rewrite import Declined, Rewrite

# Compiled transformers code calls a loop of its own for weights that are not bf16. Neither follows autocast.
PRODUCTS = {"_grouped_mm": "F.grouped_mm", "transformers.grouped_mm_fallback": "transformers' grouped_mm_fallback"}


def read_product(node: Node) -> Product | str:
    """The operands of a stock product that ours can stand for, or else the reason why it cannot."""
    call = bind(node, PRODUCTS, lambda input, mat2, offs=None, bias=None, out_dtype=None: None)
    if call is None or not all(map(is_tensor, (call["input"], call["mat2"], node))):
        return "its operands are not ordinary tensors"
    x, w = value_of(call["input"]), value_of(call["mat2"])
    if (x.ndim, w.ndim) != (2, 3) or not is_tensor(call["offs"]) or call["bias"] is not None:
        return "it is not a product of [R, K] by [E, K, N] without a bias"
    if x.dtype != w.dtype or x.dtype not in FLOATS or static_int(w.shape[0]) == 0:
        return "its operands differ in dtype or have no group"
    return Product(call["input"], call["mat2"], call["offs"])


def pin_widths(node: Node, frame: Frame) -> None:
    """Our product would do so later, but an activation is recognised only on a static number of columns."""
    product = read_product(node)
    if isinstance(product, Product) and frame.may_pin(node, value_of(product.w).shape):
        pin(*value_of(product.w).shape)


def replace_product(last: Node, frame: Frame) -> str:
    product = read_product(last)
    if isinstance(product, str):
        raise Declined(product)
    if symbols_of(value_of(product.w).shape):
        raise Declined(VARYING)
    rewrite, x, dtype = Rewrite(last), value_of(product.x), value_of(last).dtype
    named = dict(out_dtype=None if dtype == x.dtype else dtype, value=rewrite.empty(value_of(last).shape, dtype))
    with rewrite.without_autocast(frame.may_autocast(x)):
        ours = rewrite.call(torch.ops.moe.grouped_mm.default, *product, **named)
    rewrite.finish(ours)
    return "-> moe_ops.grouped_mm"
