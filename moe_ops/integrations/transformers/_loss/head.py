"""Makes an output head compute the loss in place of its logits when it is asked to.

The loss is computed inside the head's `forward`, where wrappers that shard or offload the weight have it ready.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...._functions import linear_cross_entropy
from ...._runtime.compat import is_traced
from ..._declining import Declined, name_of
from ..._modules import copies_of, without_fsdp
from ..._patching import foreign_forward, patch_forward, runs_alone
from ...peft.linears import is_pefts_forward
from .request import NAME, Request, current, tell_unfused
from .withheld import no_logits, withheld_in_eager

KIND = "head"
# Rows whose width is a multiple of this stay aligned for the kernels' widest loads.
_ALIGNMENT = 16
_LINEAR = nn.Linear.forward
_CASTS = ("float", "to", "type", "type_as", "contiguous")


def _take(head: Any) -> Request | None:
    request = current.request
    if request is None or not any([each is head for each in request.receivers]):
        return None
    request.receivers = []
    return request


class _AtProduct(TorchFunctionMode):
    """Gives a head's `F.linear` to `product`, and notes whether the head does anything else but cast."""

    def __init__(self, product: Callable[..., Tensor], dry: bool = False) -> None:
        super().__init__()
        self.product, self.dry, self.products, self.strayed = product, dry, 0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            self.products += 1
            return self.product(*args, **(kwargs or {}))
        if func.__name__ not in ("__get__", "dim", "size"):
            self.strayed = self.strayed or func.__name__ not in _CASTS
            if self.dry and self.strayed:
                raise Declined(func.__name__)
            if self.dry:
                return args[0]
        return func(*args, **(kwargs or {}))


def _obstacle(request: Request, input: Tensor, weight: Tensor) -> str | None:
    if type(weight) not in (nn.Parameter, Tensor) and not is_traced(weight):
        return "its head's weight is a " + name_of(type(weight)).rpartition(".")[2]
    if weight.ndim != 2:
        raise RuntimeError(
            f"{NAME}: the head's weight has shape {list(weight.shape)} while the head runs. It is partitioned, as "
            "under ZeRO-3 or FSDP, and nothing has gathered it; call the model through the wrapper that shards it"
        )
    if input.shape[:-1].numel() != request.target.numel():
        return "its head does not get one token for each label"
    if torch.is_grad_enabled() != request.grad_enabled:
        return "its head runs in another gradient mode than the model, as under reentrant checkpointing"
    return None


def _product(request: Request, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands for `F.linear`, and leaves the summed loss in the request."""
    if (reason := _obstacle(request, input, weight)) is not None:
        tell_unfused(request.model_key, reason)
        return F.linear(input, weight, bias)
    x = input.flatten(0, -2)
    if request.low_rank:
        # Merging an adapter into a 16-bit weight would round a small update away.
        columns = torch.cat([each.flatten(0, -2).to(x) for each, _ in request.low_rank], 1)
        rows = torch.cat([each.T.to(weight) for _, each in request.low_rank], 1)
        padding = (0, -columns.shape[1] % _ALIGNMENT)
        x, weight = torch.cat([x, F.pad(columns, padding)], 1), torch.cat([weight, F.pad(rows, padding)], 1)
    if request.vocabulary is not None:
        weight, bias = weight[: request.vocabulary], None if bias is None else bias[: request.vocabulary]
    target = request.target.to(input.device).flatten()
    request.total = linear_cross_entropy(x, weight, target, linear_bias=bias, reduction="sum", **request.options)
    return no_logits(request.total, input)


def _linear(stock: Callable[..., Tensor], head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    request = _take(head)
    if request is None:
        return stock(head, *args, **kwargs)
    if stock is _LINEAR:
        (input,) = (*args, *kwargs.values())
        return withheld_in_eager(_product(request, input, head.weight, head.bias))
    mode = _AtProduct(functools.partial(_product, request))
    with mode:
        logits = stock(head, *args, **kwargs)
    if mode.products == 1 and not mode.strayed:
        return withheld_in_eager(logits)
    tell_unfused(request.model_key, "its head does more than cast and multiply")
    request.total = None
    return stock(head, *args, **kwargs)


def _is_lora(head: Any) -> bool:
    return is_pefts_forward(type(head).forward)


def _active_adapters(layer: Any) -> list[str]:
    idle = layer.disable_adapters or layer.merged
    return [] if idle else [name for name in layer.active_adapters if name in layer.lora_A]


def _lora_obstacle(layer: Any) -> str | None:
    if any(name in layer.lora_variant or layer.lora_bias[name] for name in _active_adapters(layer)):
        return "its head's LoRA has a bias or is a variant, such as DoRA"
    return None


def _lora(stock: Callable[..., Tensor], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    request = _take(layer)
    if request is None:
        return stock(layer, *args, **kwargs)
    reason = "its head gets arguments, such as `adapter_names`" if len(args) != 1 or kwargs else _lora_obstacle(layer)
    if reason is not None:
        tell_unfused(request.model_key, reason)
        return stock(layer, *args, **kwargs)
    (x,) = args
    for name in _active_adapters(layer):
        down, up = layer.lora_A[name], layer.lora_B[name]
        columns = down(layer.lora_dropout[name](x.to(down.weight.dtype))) * layer.scaling[name]
        # Calling the module, unlike reading its weight, lets a wrapper gather it.
        rows = up(torch.eye(columns.shape[-1], dtype=columns.dtype, device=columns.device))
        request.low_rank = (*request.low_rank, (columns, rows))
    request.receivers = [without_fsdp(layer.base_layer)]
    logits = layer.base_layer(x) if request.low_rank else stock(layer, x)
    if request.total is None:
        for columns, rows in request.low_rank:
            logits = (logits + columns @ rows).to(logits.dtype)
    return logits


def parts_of(head: Any) -> list[Any]:
    """The modules that are patched: the head's copies, and the layer under an adapter."""
    heads = copies_of(head)
    return heads + [without_fsdp(each.base_layer) for each in heads if _is_lora(each)]


def check_part(head: Any) -> None:
    """A `forward` of its own is tried once. From then on each call watches what it does."""
    own = foreign_forward(head)
    if _is_lora(head):
        reason = _lora_obstacle(head) if own is None else "its head's forward has been replaced"
        if reason is None and _is_lora(without_fsdp(head.base_layer)):
            reason = "its head has one LoRA layer inside another"
        if reason is not None:
            raise Declined(reason)
    elif not isinstance(head, nn.Linear):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Declined(f"its head must be a plain nn.Linear or PEFT's LoRA over one, got {kind}")
    elif not runs_alone(head, KIND) and (own is not None or type(head).forward is not _LINEAR):
        input, mode = torch.empty(1, 0, head.in_features, device="cpu"), _AtProduct(lambda input, *_, **__: input, True)
        reason = "its head's forward does more than cast and multiply, as with quantisation or tensor parallelism"
        try:
            with mode:
                type(head).forward(head, input) if own is None else own(input)
        except Exception as error:
            raise Declined(reason) from error
        if mode.products != 1:
            raise Declined(reason)


def patch_part(head: Any) -> None:
    """It is the outermost wrapper, so that it sees all that happens to the logits."""
    if not runs_alone(head, KIND):
        patch_forward(head, KIND, _lora if _is_lora(head) else _linear, outermost=True)
