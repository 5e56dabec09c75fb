"""A frozen linear layer and PEFT's LoRA on it, as one node of autograd's graph.

With adapters on the attention, PEFT's own code takes a quarter of a step's host time.
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..._ops.library import are_unwatched, backward_by_name
from ..._runtime.compat import guarded

# The attribute with which `optimize` marks a model's linear layers, since PEFT may wrap them later.
_MARK = "_moe_ops_takes_adapters"


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _gradients(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    rows, w, a, b, projected = ctx.saved_tensors
    shape, grad = (*grad.shape[:-1], w.shape[1]), _rows(grad)
    d_projected, found = grad @ b, {}
    if "x" in wanted:
        dx = grad @ w
        found["x"] = (dx if ctx.drops else dx.addmm_(d_projected, a, alpha=ctx.scale)).view(shape)
    # With a `beta` of 0, the first operand gives only a shape.
    if "dropped" in wanted:
        found["dropped"] = torch.addmm(rows, d_projected, a, beta=0, alpha=ctx.scale).view(shape)
    if "a" in wanted:
        found["a"] = torch.addmm(a, d_projected.T, rows, beta=0, alpha=ctx.scale)
    if "b" in wanted:
        found["b"] = torch.addmm(b, grad.T, projected, beta=0, alpha=ctx.scale)
    return found


class _AdaptedLinear(torch.autograd.Function):
    """In the dtype of `w`. The adapter reads `dropped` in place of `x`, if there is one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, w: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        rows, a, b = _rows(x if dropped is None else dropped).to(w.dtype), a.to(w.dtype), b.to(w.dtype)
        out = F.linear(rows if dropped is None else _rows(x), w, bias)
        projected = F.linear(rows, a)
        out.addmm_(projected, b.T, alpha=scale)
        ctx.save_for_backward(rows, w, a, b, projected)
        ctx.scale, ctx.drops = scale, dropped is not None
        return out.view(*x.shape[:-1], w.shape[0]).detach()  # the caller may not write to a function's view

    backward = staticmethod(backward_by_name(("x", "dropped", "w", "bias", "a", "b", "scale"), _gradients))


@guarded(lambda *modules: False)
def _are_bare(*modules: Any) -> bool:
    """Whether a call of each runs its class's `forward`, and nothing else."""
    for each in modules:
        is_hooked = each._forward_pre_hooks or each._forward_hooks or each._backward_pre_hooks or each._backward_hooks
        if is_hooked or "forward" in each.__dict__:
            return False
    return not torch_module._has_any_global_hook()


def _at_once(wrapper: Any, x: Tensor) -> Tensor | None:
    """The wrapper's result, or `None` for a call that is in any way unusual."""
    names = wrapper.active_adapters
    if wrapper.disable_adapters or wrapper.merged or len(names) != 1 or (name := names[0]) in wrapper.lora_variant:
        return None
    firsts = wrapper.lora_A
    if name not in firsts:
        return None
    base, first, second, dropout = wrapper.base_layer, firsts[name], wrapper.lora_B[name], wrapper.lora_dropout[name]
    if not (type(base) is type(first) is type(second) is nn.Linear and _are_bare(base, first, second, dropout)):
        return None
    w, bias, a, b, scale = base.weight, base.bias, first.weight, second.weight, wrapper.scaling[name]
    if not (type(w) is type(a) is type(b) is nn.Parameter and type(scale) in (int, float) and are_unwatched(x)):
        return None
    if w.requires_grad or (bias is not None and bias.requires_grad) or not (first.bias is second.bias is None):
        return None
    # Without autocast, PEFT multiplies in the adapter's own dtype.
    kind, dtype = x.device.type, w.dtype
    casts = torch.is_autocast_enabled(kind)
    if casts and torch.get_autocast_dtype(kind) is not dtype:
        return None
    if not {x.dtype, a.dtype, b.dtype} <= {dtype, torch.float32 if casts else dtype}:
        return None
    dropped = None if type(dropout) is nn.Identity else dropout(x.to(a.dtype))
    return _AdaptedLinear.apply(x, dropped, w, bias, a, b, scale)


def _fusing(stock_type: Any) -> Callable[..., Tensor]:
    stock_forward = stock_type.forward

    @functools.wraps(stock_forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_usual = not (torch.compiler.is_compiling() or args or kwargs) and type(self) is stock_type
        out = _at_once(self, x) if is_usual and _MARK in self.base_layer.__dict__ else None
        return stock_forward(self, x, *args, **kwargs) if out is None else out

    return forward


def _tried_wrapper() -> Any:
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["layer"], init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        layers = peft.inject_adapter_in_model(config, nn.ModuleDict({"layer": nn.Linear(4, 5)})).double()
        wrapper, x = layers["layer"], torch.randn(3, 4, dtype=torch.float64)
    ours = _at_once(wrapper, x)
    if ours is None or not torch.allclose(ours, wrapper(x)):
        raise ValueError("a trial adapter gave another result")
    return type(wrapper)


@functools.cache
def _wrapper_type() -> Any:
    """PEFT's wrapper of a linear layer, from now on with our forward, or `None`."""
    if importlib.util.find_spec("peft") is None:
        return None
    try:
        with ThreadPoolExecutor(1) as pool:  # a new thread is free of the caller's modes and autocast
            kind = pool.submit(_tried_wrapper).result()
    except Exception as error:  # whatever an unknown release raises
        return warnings.warn(f"moe_ops leaves adapters on linear layers to PEFT's own code: {error!r}", stacklevel=4)
    kind.forward = _fusing(kind)
    return kind


def fuse_linear_adapters(model: Any) -> list[str]:
    """Marks all linear layers but the head, and names those that have an adapter already."""
    head, wrapper_type = model.get_output_embeddings(), _wrapper_type()
    of_head = set(head.modules()) if isinstance(head, nn.Module) else set()
    modules = {name: module for name, module in model.named_modules() if module not in of_head and wrapper_type}
    for module in modules.values():
        if type(module) is nn.Linear:
            vars(module)[_MARK] = True
    return [name for name, each in modules.items() if type(each) is wrapper_type and _MARK in vars(each.base_layer)]


def unmark(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)
