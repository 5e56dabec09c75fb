"""Adds the passes to lists of patterns that Inductor always applies. The `*_custom_pass` settings stay the user's."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.fx_passes.joint_graph import patterns as with_gradients
from torch._inductor.fx_passes.pre_grad import efficient_conv_bn_eval_pass as before_autograd
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern
from torch.fx import Node

from moe_ops._runtime.guard import guarded

from . import fp8, layer, repeats, snapshot
from .rewrite import attempt


def _register(patterns: Any, op: str, what: str, rewrite: Callable[[Node], str | None]) -> None:
    """A pattern is looked up by its op, so it is never tried on a graph that holds none of ours."""
    packet = getattr(torch.ops.moe, op)

    @register_graph_pattern(CallFunctionVarArgs([packet, packet.default]), pass_dict=patterns)
    @guarded("its passes", lambda *arguments, **keywords: None)
    def handle(match: Any, *arguments: Any, **keywords: Any) -> None:
        attempt(what, rewrite, match.output_node())


def install() -> None:
    snapshot.install()
    _register(before_autograd, "unpermute", "expert layer", layer.fuse_layer)
    _register(before_autograd, "quantize", "quantize of permute", fp8.quantize_before_permute)
    _register(before_autograd, "quantize", "quantize of an activation", fp8.fuse_activation)
    _register(before_autograd, "grouped_mm", "grouped_mm of dequantised operands", fp8.fold_scales)
    _register(with_gradients, "_cast", "repeated cast", repeats.reuse_earlier)
    _register(with_gradients, "_quantize", "repeated quantisation", repeats.reuse_earlier)
