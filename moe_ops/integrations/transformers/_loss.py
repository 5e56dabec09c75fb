"""`fuse_loss`: a wrapper around `forward` gives the head the labels, and `loss_function` collects the head's answer."""

import functools
import inspect
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ._head import FusedLossHead, Request, check_linear, convert, linears_of, restore
from ._probe import LogitRule, NotUnderstood, logit_rule

_Model = TypeVar("_Model", bound=nn.Module)


class _FusedLoss:
    """A fused model's `loss_function`. The fusion is in force for as long as it stays that."""

    def __init__(self, model: Any, rule: LogitRule, in_eval: bool, low_memory: bool) -> None:
        self.model, self.in_eval, self.takes_options = model, in_eval, rule.takes_options
        self.options = {"logit_scale": rule.scale, "softcap": rule.softcap, "low_memory": low_memory}
        self.inner_forward = model.forward
        self.had_own_forward = "forward" in vars(model)
        self.labels_position = list(inspect.signature(type(model).forward).parameters).index("labels") - 1
        self.request: Request | None = None

    def __call__(self, *args: Any, num_items_in_batch: Tensor | int | None = None, **kwargs: Any) -> Tensor:
        request = self.request
        if request is None:
            return ForCausalLMLoss(*args, num_items_in_batch=num_items_in_batch, **kwargs)
        total = request.total
        assert total is not None
        count = num_items_in_batch
        if count is None:
            count = (request.target != request.options["ignore_index"]).sum()
        # A batch without a counted label has a loss of 0.
        if isinstance(count, Tensor):
            return total / torch.where(count == 0, 1, count).to(total.device)
        return total / (count or 1)

    def applies(self) -> bool:
        model = self.model
        return model.loss_function is self and (self.in_eval or model.training or torch.is_grad_enabled())

    def request_for(self, labels: Tensor, kwargs: dict[str, Any]) -> Request:
        given = kwargs if self.takes_options else {}
        ignore_index, target = given.get("ignore_index", -100), given.get("shift_labels")
        if target is None:
            target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        return Request(target, {**self.options, "ignore_index": ignore_index})

    def post(self, heads: list[FusedLossHead], request: Request | None) -> None:
        self.request = request
        for head in heads:
            head.inbox.request = request


def _forward(fused: _FusedLoss, /, *args: Any, **kwargs: Any) -> Any:
    labels = args[fused.labels_position] if len(args) > fused.labels_position else kwargs.get("labels")
    if labels is None or not fused.applies():
        return fused.inner_forward(*args, **kwargs)
    heads = linears_of(fused.model.get_output_embeddings())
    if not all(isinstance(head, FusedLossHead) for head in heads):
        raise RuntimeError(
            "moe_ops.integrations.transformers.fuse_loss: the model's head has been replaced or wrapped since its "
            "loss was fused; call fuse_loss(model) again, or unfuse_loss(model)"
        )
    fused.post(heads, fused.request_for(labels, kwargs))
    try:
        return fused.inner_forward(*args, **kwargs)
    finally:
        fused.post(heads, None)


def _unwrapped(function: str, model: nn.Module) -> Any:
    """The transformers model inside any wrappers: PEFT's, `torch.compile`'s, DDP's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"moe_ops.integrations.transformers.{function}: model must be a transformers model or a wrapper around one, "
        f"got {type(model).__name__}"
    )


def _checked_rule(model: Any) -> LogitRule:
    head = model.get_output_embeddings()
    if head is None or model.config.is_encoder_decoder:
        raise NotUnderstood("it is not a causal language model with an output head")
    if model.loss_function is not ForCausalLMLoss and not isinstance(model.loss_function, _FusedLoss):
        raise NotUnderstood("its `loss_function` is not transformers' causal language-model loss")
    for linear in linears_of(head):
        check_linear(linear)
    return logit_rule(model, head)


def fuse_loss(model: _Model, *, in_eval: bool = False, low_memory: bool = False) -> _Model:
    """Make a causal language model compute its loss with `linear_cross_entropy`, in place, and return it.

    A call with `labels` then returns logits of shape `[batch, sequence, 0]`. Calls without labels are unchanged, and
    so, unless `in_eval` is set, are calls in eval mode without gradients, whose logits metrics may need.
    `low_memory` goes to `linear_cross_entropy`. A model whose loss this cannot reproduce raises `ValueError`.
    """
    inner = _unwrapped("fuse_loss", model)
    try:
        rule = _checked_rule(inner)
    except NotUnderstood as reason:
        raise ValueError(
            f"moe_ops.integrations.transformers.fuse_loss: cannot fuse the loss of {type(inner).__name__}: {reason}"
        ) from reason.__cause__
    unfuse_loss(inner)
    for head in linears_of(inner.get_output_embeddings()):
        convert(head)
    fused = inner.loss_function = _FusedLoss(inner, rule, in_eval, low_memory)
    # Not a hook, since PEFT calls `forward` directly. `Trainer` and `generate` read the wrapped signature.
    inner.forward = functools.update_wrapper(functools.partial(_forward, fused), fused.inner_forward, updated=())
    return model


def unfuse_loss(model: _Model) -> _Model:
    """Undo `fuse_loss`, in place, and return the model. A model that is not fused stays as it is."""
    inner = _unwrapped("unfuse_loss", model)
    if isinstance(vars(inner).get("_loss_function"), _FusedLoss):
        del inner._loss_function
    # If something has wrapped `forward` again, as accelerate does for autocast, our wrapper stays and passes calls on.
    if isinstance(inner.forward, functools.partial) and inner.forward.func is _forward:
        fused = inner.forward.args[0]
        del inner.forward
        if fused.had_own_forward:
            inner.forward = fused.inner_forward
    for module in inner.modules():
        restore(module)
    return model
