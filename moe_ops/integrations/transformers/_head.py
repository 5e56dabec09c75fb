"""Makes an output head compute the loss in place of its logits when it is asked to.

The loss is computed inside the head's `forward`, where wrappers that shard or offload the weight have it ready.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._functions import linear_cross_entropy
from ._calls import NAME, Method, NotUnderstood, Request, forward_slot, tell_unfused, without_fsdp
from ._withheld import no_logits, withheld_in_eager

# Rows whose width is a multiple of this stay aligned for the kernels' widest loads.
_ALIGNMENT = 16
_CASTS = ("float", "to", "type", "type_as", "contiguous")


class Inbox:
    """Holds the request, because `torch.compile` follows writes to a plain object better than to a module."""

    def __init__(self) -> None:
        self.request: Request | None = None


def _take(head: Any) -> Request | None:
    """A `forward` that a wrapper still holds can outlive the inbox."""
    inbox = getattr(head, "_loss_inbox", None)
    if inbox is None:
        return None
    request, inbox.request = inbox.request, None
    return request


def post(heads: list[Any], request: Request | None) -> None:
    for head in heads:
        head._loss_inbox.request = request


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
                raise NotUnderstood(func.__name__)
            if self.dry:
                return args[0]
        return func(*args, **(kwargs or {}))


def _obstacle(request: Request, input: Tensor, weight: Tensor) -> str | None:
    if type(weight).__name__ not in ("Parameter", "Tensor", "FakeTensor"):
        return f"its head's weight is a {type(weight).__name__}"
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


def _stock(head: Any, own: Any, *args: Any, **kwargs: Any) -> Tensor:
    return type(head).forward(head, *args, **kwargs) if own is None else own(*args, **kwargs)


def _linear_forward(own: Any, head: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    request = _take(head)
    if request is None:
        return _stock(head, own, *args, **kwargs)
    if own is None and type(head).forward is nn.Linear.forward:
        (input,) = (*args, *kwargs.values())
        return withheld_in_eager(_product(request, input, head.weight, head.bias))
    mode = _AtProduct(functools.partial(_product, request))
    with mode:
        logits = _stock(head, own, *args, **kwargs)
    if mode.products == 1 and not mode.strayed:
        return withheld_in_eager(logits)
    tell_unfused(request.model_key, "its head does more than cast and multiply")
    request.total = None
    return _stock(head, own, *args, **kwargs)


def _is_lora(head: Any) -> bool:
    forward = type(head).forward
    return (forward.__module__, forward.__qualname__) == ("peft.tuners.lora.layer", "Linear.forward")


def _active_adapters(layer: Any) -> list[str]:
    idle = layer.disable_adapters or layer.merged
    return [] if idle else [name for name in layer.active_adapters if name in layer.lora_A]


def _lora_obstacle(layer: Any) -> str | None:
    if any(name in layer.lora_variant or layer.lora_bias[name] for name in _active_adapters(layer)):
        return "its head's LoRA has a bias or is a variant, such as DoRA"
    return None


def _lora_forward(own: Any, layer: Any, /, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    request = _take(layer)
    if request is None:
        return _stock(layer, own, x, *args, **kwargs)
    reason = "its head gets arguments, such as `adapter_names`" if args or kwargs else _lora_obstacle(layer)
    if reason is not None:
        tell_unfused(request.model_key, reason)
        return _stock(layer, own, x, *args, **kwargs)
    for name in _active_adapters(layer):
        down, up = layer.lora_A[name], layer.lora_B[name]
        columns = down(layer.lora_dropout[name](x.to(down.weight.dtype))) * layer.scaling[name]
        # Calling the module, unlike reading its weight, lets a wrapper gather it.
        rows = up(torch.eye(columns.shape[-1], dtype=columns.dtype, device=columns.device))
        request.low_rank = (*request.low_rank, (columns, rows))
    post([without_fsdp(layer.base_layer)], request)
    logits = layer.base_layer(x) if request.low_rank else _stock(layer, own, x)
    if request.total is None:
        for columns, rows in request.low_rank:
            logits = (logits + columns @ rows).to(logits.dtype)
    return logits


class _Forward:
    def __init__(self, head: Any) -> None:
        self.own, self.function = _own_forward(head), _lora_forward if _is_lora(head) else _linear_forward

    def __call__(self, head: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(self.own, head, *args, **kwargs)


def receivers(head: Any) -> list[Any]:
    """The head itself, or each copy of it that PEFT's `modules_to_save` may call."""
    head = without_fsdp(head)
    if any(kind.__name__ == "ModulesToSaveWrapper" for kind in type(head).__mro__):
        return [without_fsdp(each) for each in (head.original_module, *head.modules_to_save.values())]
    return [head]


def parts_of(head: Any) -> list[Any]:
    """The modules that `convert` changes: the receivers, and the layer under an adapter."""
    heads = receivers(head)
    return heads + [without_fsdp(each.base_layer) for each in heads if _is_lora(each)]


def _own_forward(head: Any) -> Any:
    """What has replaced the `forward` of the head's class, other than ours."""
    forward = vars(head).get(forward_slot(head))
    if isinstance(forward, Method):
        return forward.__func__.own
    return None if getattr(forward, "__func__", None) is type(head).forward else forward


def is_converted(head: Any) -> bool:
    return isinstance(vars(head).get(forward_slot(head)), Method)


def check_part(head: Any) -> None:
    own = _own_forward(head)
    if _is_lora(head):
        reason = _lora_obstacle(head) if own is None else "its head's forward has been replaced"
        if reason is None and _is_lora(without_fsdp(head.base_layer)):
            reason = "its head has one LoRA layer inside another"
        if reason is not None:
            raise NotUnderstood(reason)
    elif not isinstance(head, nn.Linear):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise NotUnderstood(f"its head must be a plain nn.Linear or PEFT's LoRA over one, got {kind}")
    elif not is_converted(head) and (own is not None or type(head).forward is not nn.Linear.forward):
        input, mode = torch.empty(1, 0, head.in_features, device="cpu"), _AtProduct(lambda input, *_, **__: input, True)
        reason = "its head's forward does more than cast and multiply, as with quantisation or tensor parallelism"
        try:
            with mode:
                _stock(head, own, input)
        except Exception as error:
            raise NotUnderstood(reason) from error
        if mode.products != 1:
            raise NotUnderstood(reason)


def convert(head: Any) -> None:
    """Replace the instance's `forward`, which keeps its class, parameters, ties, hooks and state-dict keys."""
    if not is_converted(head):
        head._loss_inbox = Inbox()
        setattr(head, forward_slot(head), Method(_Forward(head), head))


def restore(head: Any) -> None:
    """A `forward` that has since been wrapped stays; without a request it is the stock one."""
    if "_loss_inbox" in vars(head) and is_converted(head):
        slot, own = forward_slot(head), _own_forward(head)
        del head._loss_inbox
        if slot == "forward" and own is None:
            del head.forward
        else:
            setattr(head, slot, own or MethodType(type(head).forward, head))
