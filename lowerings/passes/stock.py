"""Rewrites of stock PyTorch into our ops. Only `backend="moe"` applies them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from moe_ops._ops.checks import FLOATS

from .. import report
from .frame import VARYING, Frame
from .nodes import bind, is_tensor, name_of, static_int, value_of
from .rewrite import Rewrite, attempt
from .stock_loss import fuse_loss


def _replace_grouped_mm(last: Node, frame: Frame) -> None:
    what = "F.grouped_mm"
    call = bind(last, lambda input, mat2, offs=None, bias=None, out_dtype=None: None)
    if call is None or not all(map(is_tensor, (call["input"], call["mat2"], last))):
        return
    x, w, dtype = value_of(call["input"]), value_of(call["mat2"]), value_of(last).dtype
    if (x.ndim, w.ndim) != (2, 3) or not is_tensor(call["offs"]) or call["bias"] is not None:
        return report.declined(what, "it is not a product of [R, K] by [E, K, N] without a bias")
    if x.dtype != w.dtype or x.dtype not in FLOATS or static_int(w.shape[0]) == 0:
        return report.declined(what, "its operands differ in dtype or have no group")
    if not frame.may_pin(last, w.shape):
        return report.declined(what, VARYING)
    rewrite = Rewrite(last, [])
    if not rewrite.is_allowed(what):
        return
    with rewrite.without_autocast(frame.may_autocast(x)):
        product = rewrite.call(
            torch.ops.moe.grouped_mm.default,
            x=call["input"],
            w=call["mat2"],
            offsets=call["offs"],
            out_dtype=None if dtype == x.dtype else dtype,
            value=rewrite.empty(value_of(last).shape, dtype),
        )
    rewrite.finish(product, f"{what} -> moe_ops.grouped_mm")


def rewrite_stock_code(root: GraphModule, inputs: Sequence[Any] = ()) -> None:
    """Rewrite `root` and the graphs nested in it, such as checkpointed regions."""
    frame = Frame(root, inputs)
    for module in frame.modules:
        for node in list(module.graph.nodes):
            if name_of(node) == "_grouped_mm":
                attempt(functools.partial(_replace_grouped_mm, frame=frame), node)
            elif node.target is F.cross_entropy:
                attempt(functools.partial(fuse_loss, frame=frame), node)
        module.recompile()
