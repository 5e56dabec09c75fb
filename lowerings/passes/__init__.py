"""Graph passes. Each is a function of the last node of its pattern, and does nothing if the rest is not there.

They join lists of patterns that Inductor always applies. The `*_custom_pass` settings are left to the user.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.fx_passes import pre_grad
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern
from torch.fx import Node

from . import layer


def _register(patterns: Any, op: str, rewrite: Callable[[Node], None]) -> None:
    packet = getattr(torch.ops.moe, op)
    register_graph_pattern(CallFunctionVarArgs([packet, packet.default]), pass_dict=patterns)(
        lambda match, *args, **kwargs: rewrite(match.output_node())
    )


def install() -> None:
    before_autograd = pre_grad.efficient_conv_bn_eval_pass
    _register(before_autograd, "unpermute", layer.fuse_layer)
