"""Finds what a model does to its logits between the head and the loss, by running that stretch on known values.

Families keep their scale and soft cap under different names, some of which multiply in one family and divide in
another. The model's own `forward` is the only reliable account. It runs here on the CPU with stand-ins for every
module that has weights, so the model may be of any size, sharded, or on the meta device.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_TOKENS = 2
_LOSS = 1.25
# Powers of two, so that scaling by them is exact: far below any soft cap, and far above.
_SMALL, _LARGE = 2.0**-30, 2.0**40


class LogitRule(NamedTuple):
    scale: float
    softcap: float | None
    # Whether `shift_labels` and `ignore_index` get from the model's keyword arguments to its loss function.
    takes_options: bool


class NotUnderstood(Exception):
    """Its message says what the model does that the fused loss cannot."""


class _StandIn:
    """Has a module's attributes, and answers every call with `result`."""

    def __init__(self, module: nn.Module, result: Any) -> None:
        self._module, self._result = module, result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._result

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _StandIn(value, self._result) if isinstance(value, nn.Module) else value


class _BackboneOutput:
    """Hidden states, and nothing else that a backbone may return."""

    def __init__(self, width: int) -> None:
        self.last_hidden_state = torch.zeros(1, _TOKENS, width)

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _seen_by_loss(model: Any, head: Any, logits: Tensor) -> tuple[Tensor, bool]:
    """What the loss function gets when the head returns `logits`, and whether it gets the options too."""
    labels = torch.arange(_TOKENS).unsqueeze(0)
    calls = []

    def loss_function(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        calls.append((logits, labels, "ignore_index" in kwargs))
        return torch.tensor(_LOSS)

    def stand_in(module: nn.Module | None) -> Callable[..., Any] | None:
        if module is None or next(module.parameters(), None) is None:
            return module
        return _StandIn(module, logits if module is head else _BackboneOutput(head.weight.shape[1]))

    shell = object.__new__(type(model))  # `copy.copy` would trip over the `__new__` that FSDP adds
    vars(shell).update(vars(model))
    shell._modules = {name: stand_in(module) for name, module in model._modules.items()}
    shell.loss_function = loss_function
    parameters = inspect.signature(type(model).forward).parameters
    options: dict[str, Any] = {"output_router_logits": False} if "output_router_logits" in parameters else {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        options["ignore_index"] = -100
    try:
        loss = type(model).forward(shell, input_ids=labels, labels=labels, **options)[0]
    except Exception as error:
        raise NotUnderstood(f"its forward is more than a backbone, a head and a loss ({error!r})") from error
    if len(calls) != 1:
        raise NotUnderstood("it does not take its loss from one call of `loss_function`")
    seen, seen_labels, takes_options = calls[0]
    if not torch.equal(seen_labels, labels):
        raise NotUnderstood("it changes the labels before the loss")
    if not isinstance(seen, Tensor) or seen.shape != logits.shape:
        raise NotUnderstood("it changes the shape of the logits before the loss")
    if loss != _LOSS:
        raise NotUnderstood("it adds a term of its own to the loss")
    return seen.double(), takes_options


def logit_rule(model: Any, head: Any) -> LogitRule:
    """The scale and soft cap that reproduce the model's logits. Raises `NotUnderstood` if none do."""
    shape = (1, _TOKENS, head.weight.shape[0])
    with torch.no_grad(), torch.device("cpu"):
        small, large, larger = (
            float(_seen_by_loss(model, head, torch.full(shape, value, dtype=torch.float64))[0].flatten()[0])
            for value in (_SMALL, _LARGE, 2 * _LARGE)
        )
        scale, softcap = small / _SMALL, abs(large) if large == larger else None
        ramp = torch.linspace(-200, 200, shape[1] * shape[2], dtype=torch.float64).view(shape)
        expected = ramp * scale if softcap is None else softcap * torch.tanh(ramp * scale / softcap)
        seen, takes_options = _seen_by_loss(model, head, ramp)
        if not torch.allclose(seen, expected, rtol=1e-5, atol=1e-6):
            raise NotUnderstood("it does more to the logits than scale and soft-cap them")
        _seen_by_loss(model, head, ramp[..., :0])  # what the fused head hands it
    return LogitRule(scale, softcap, takes_options)
