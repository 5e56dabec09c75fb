"""An output head that computes the loss in place of its logits when it is asked to."""

import functools
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..._functions import linear_cross_entropy
from ._probe import NotUnderstood


@dataclass
class Request:
    """One call's question to the head, and its answer."""

    target: Tensor
    options: dict[str, Any]
    total: Tensor | None = None


class Inbox:
    """Holds the request, because `torch.compile` follows writes to a plain object better than to a module."""

    def __init__(self) -> None:
        self.request: Request | None = None


class FusedLossHead(nn.Linear):
    """The loss is `forward`'s result, so hooks that gather and release the weight (FSDP's) surround both its passes.

    Only after the hooks does the call exchange it for logits of width 0, on which the model's own code runs for free.
    """

    inbox: Inbox

    def forward(self, input: Tensor) -> Tensor:
        request = self.inbox.request
        if request is None:
            return super().forward(input)
        target = request.target.to(input.device).flatten()
        return linear_cross_entropy(
            input.flatten(0, -2), self.weight, target, linear_bias=self.bias, reduction="sum", **request.options
        )

    def __call__(self, input: Tensor) -> Tensor:
        result = super().__call__(input)
        request = self.inbox.request
        if request is None:
            return result
        request.total = result
        return input.new_empty(*input.shape[:-1], 0)


def linears_of(head: Any) -> list[Any]:
    """The head itself, or each copy of it that PEFT's `modules_to_save` may call."""
    if type(head).__name__ == "ModulesToSaveWrapper":
        return [head.original_module, *head.modules_to_save.values()]
    return [head]


def check_linear(head: Any) -> None:
    if not isinstance(head, nn.Linear) or type(head).forward not in (nn.Linear.forward, FusedLossHead.forward):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise NotUnderstood(f"its head must be a plain nn.Linear, with no adapter or quantisation, got {kind}")
    # accelerate's device hooks keep the forward that they wrap as `_old_forward`.
    inner = getattr(head, "_old_forward", head.forward)
    if getattr(inner, "__func__", None) not in (nn.Linear.forward, FusedLossHead.forward):
        raise NotUnderstood("its head's forward has been replaced, as tensor parallelism does")


@functools.cache
def _fused_class(base: type) -> type:
    """FSDP and parametrisations give a module a subclass of their own, which must stay."""
    return FusedLossHead if base is nn.Linear else type(FusedLossHead.__name__, (base, FusedLossHead), {})


def _become(head: Any, kind: type) -> None:
    head.__class__ = kind
    for name in ("_old_forward", "forward"):
        if isinstance(vars(head).get(name), MethodType):
            setattr(head, name, MethodType(type(head).forward, head))


def convert(head: Any) -> None:
    """Change the head's class in place, which keeps its parameters, ties, hooks and state-dict keys."""
    if not isinstance(head, FusedLossHead):
        head.inbox, head._unfused_class = Inbox(), type(head)
        _become(head, _fused_class(head._unfused_class))


def restore(head: Any) -> None:
    """A head that has since been subclassed again keeps its class; without a request it is an `nn.Linear`."""
    if isinstance(head, FusedLossHead) and type(head) is _fused_class(vars(head)["_unfused_class"]):
        del head.inbox
        _become(head, vars(head).pop("_unfused_class"))
