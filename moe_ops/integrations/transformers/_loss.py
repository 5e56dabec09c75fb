"""`fuse_loss`: a wrapper around `forward` gives the head the labels, and `loss_function` collects the head's answer."""

import functools
import inspect
import itertools
import math
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ._calls import NAME, Method, NotUnderstood, Request, layers_of, model_inside, target_of, tell, tell_unfused
from ._head import post, restore
from ._plan import Plan
from ._reads import is_usual_argument
from ._withheld import withheld, zero_from

_Model = TypeVar("_Model", bound=nn.Module)

# What runs while `torch.compile` traces takes only constants, so it finds its model by a key.
_BY_KEY: "weakref.WeakValueDictionary[str, _FusedLoss]" = weakref.WeakValueDictionary()
_KEYS = itertools.count()


class _FusedLoss:
    """A fused model's `loss_function`. The fusion is in force for as long as it stays that."""

    def __init__(self, model: Any) -> None:
        self.model, self.inner_forward = model, vars(model).get("forward")
        self.plan, self.in_eval, self.low_memory, self.skip_ignored = Plan(), False, False, True
        self.was_assigned = "_loss_function" in vars(model)
        self.request: Request | None = None
        # Until the first fused call, a hook on the backbone looks for training that goes around the fusion.
        self.watch: Any = None
        self._register()

    def _register(self) -> None:
        self.key = str(next(_KEYS))
        _BY_KEY[self.key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def own_function(self) -> Any:
        """What the model's `loss_function` would be now without this."""
        if self.was_assigned:
            return ForCausalLMLoss
        return LOSS_MAPPING.get(getattr(self.model, "loss_type", ""), LOSS_MAPPING["ForCausalLM"])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        own = self.own_function()
        return (self._causal if own is ForCausalLMLoss else own)(*args, **kwargs)

    def _causal(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        request, count = self.request, num_items_in_batch
        if request is None or request.total is None or logits.shape[-1]:
            return ForCausalLMLoss(logits, labels, vocab_size, count, ignore_index, shift_labels, **kwargs)
        total = request.total + zero_from(logits).to(request.total.device)
        if labels is not request.given[0] or shift_labels is not request.given[1] or ignore_index != request.given[2]:
            total = _if_same_target(total, request, target_of(labels, shift_labels, ignore_index), ignore_index)
        if count is None:
            count = (request.target != ignore_index).sum()
        # A batch without a counted label has a loss of 0.
        if isinstance(count, Tensor):
            return total / torch.where(count == 0, 1, count).to(total.device)
        return total / (count or 1)

    def applies(self) -> bool:
        model = self.model
        return model.loss_function is self and (self.in_eval or model.training or torch.is_grad_enabled())

    def request_for(self, labels: Tensor, kwargs: dict[str, Any]) -> Request | None:
        _follow(self.key)
        if torch.compiler.is_compiling() and not self.plan.is_current(self.model):
            raise RuntimeError(f"{NAME}: the model changed while it was being compiled")
        if self.own_function() is not ForCausalLMLoss:
            tell_unfused(self.key, "its `loss_type` no longer names transformers' causal language-model loss")
            return None
        rule = self.plan.rule
        if rule is None or not self.plan.receivers:
            return None
        passed = kwargs if rule.takes_options else {}
        given = (labels, passed.get("shift_labels"), passed.get("ignore_index", -100))
        options = {"logit_scale": rule.scale, "softcap": rule.softcap, "ignore_index": given[2]}
        options.update(low_memory=self.low_memory, skip_ignored=self.skip_ignored)
        return Request(self.key, given, target_of(*given), options, rule.vocabulary, torch.is_grad_enabled())

    def stop_watching(self) -> None:
        if self.watch is not None:
            self.watch.remove()
            self.watch = None


def _notice_bypass(key: str, backbone: nn.Module, args: Any) -> None:
    if backbone.training and torch.is_grad_enabled():
        tell(
            key,
            "the model is being trained without its fused loss, which runs only in a call of the model with `labels`. "
            "A trainer that brings its own head or loss gains nothing from fuse_loss. "
            "For TRL's trainers, call moe_ops.integrations.trl.enable()",
        )


def _if_same_target(total: Tensor, request: Request, target: Tensor, ignore_index: int) -> Tensor:
    """Other labels than the head used are an error, or a NaN loss where finding out would wait or break the graph."""
    if target.numel() == request.target.numel() and ignore_index == request.given[2]:
        same = (target.flatten() == request.target.to(target.device).flatten()).all()
        if target.device.type != "cpu" or torch.compiler.is_compiling():
            return total * torch.where(same, 1, math.nan).to(total.device)
        if same:
            return total
    raise RuntimeError(f"{NAME}: the model changed the labels on their way to its loss; call unfuse_loss(model)")


@torch.compiler.assume_constant_result
def _follow(key: str) -> None:
    """Runs in each eager call, and whenever compiled code is traced."""
    _update(key)


@torch.compiler.disable
def _update(key: str) -> None:
    fused = _BY_KEY[key]
    fused.stop_watching()
    try:
        fused.plan.update(fused.model)
    except NotUnderstood as reason:
        tell_unfused(key, str(reason))


class _Forward:
    """A fused model's `forward`, unbound. It finds all state in the model, as a copy's wrappers share this object."""

    def __init__(self, stock: Any) -> None:
        parameters = list(inspect.signature(stock).parameters.values())[1:]
        self.stock, self.names = stock, tuple(each.name for each in parameters)
        self.factors = tuple(each.name for each in parameters if isinstance(each.default, float))
        self.optional = tuple(each.name for each in parameters if each.default is None)

    def __deepcopy__(self, memo: Any) -> "_Forward":
        return self

    @property
    def __name__(self) -> str:
        """A plain method is pickled as its name, and under any name this one would load as the stock `forward`."""
        raise AttributeError(
            f"{NAME}: this model's `forward` was bound anew, as accelerate does before 1.16, and cannot be pickled. "
            "Upgrade accelerate, or save the state dict"
        )

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` read it."""
        return inspect.signature(self.stock)

    def _request(self, fused: _FusedLoss, args: Any, kwargs: dict[str, Any]) -> Request | None:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        if given.get("labels") is None or not fused.applies():
            return None
        request = fused.request_for(given["labels"], kwargs)
        # The probe runs `forward` with its defaults, so it cannot know what a temperature, say, does to the logits.
        for name, value in given.items():
            is_factor = name in self.factors or (isinstance(value, float) and name != "num_items_in_batch")
            is_news = value is not None or name not in self.optional
            if is_factor or (fused.plan.is_custom and is_news and not is_usual_argument(name)):
                tell_unfused(fused.key, "the call's argument `" + name + "` may change the logits")
                return None
        return request

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        fused = getattr(model, "_fused_loss", None)
        request = None if fused is None else self._request(fused, args, kwargs)
        if fused is None or request is None:
            return _inner_forward(model, fused, args, kwargs)
        fused.request = request
        post(fused.plan.receivers, request)
        try:
            output = _inner_forward(model, fused, args, kwargs)
        finally:
            fused.request = None
            post(fused.plan.parts, None)
        if isinstance(output, tuple):
            return tuple(withheld(each) for each in output)
        if "logits" in output:
            output["logits"] = withheld(output["logits"])
        return output


def _inner_forward(model: Any, fused: _FusedLoss | None, args: Any, kwargs: Any) -> Any:
    if fused is None or fused.inner_forward is None:
        return type(model).forward(model, *args, **kwargs)
    return fused.inner_forward(*args, **kwargs)


def _has_our_forward(model: Any) -> bool:
    return any(isinstance(layer, _Forward) for layer in layers_of(model.forward))


def _checked_plan(model: Any) -> Plan:
    if model.get_output_embeddings() is not None:
        function = model.loss_function
        if (function.own_function() if isinstance(function, _FusedLoss) else function) is not ForCausalLMLoss:
            raise NotUnderstood("its `loss_function` is not transformers' causal language-model loss")
        if not _has_our_forward(model) and type(model).forward not in layers_of(model.forward):
            raise NotUnderstood("its forward has been replaced by one that does not declare it as `__wrapped__`")
        if "labels" not in inspect.signature(type(model).forward).parameters:
            raise NotUnderstood("its forward has no argument `labels`")
    plan = Plan()
    plan.update(model)
    return plan


def fuse_loss(model: _Model, *, in_eval: bool = False, low_memory: bool = False, skip_ignored: bool = True) -> _Model:
    """Make a causal language model compute its loss with `linear_cross_entropy`, in place, and return it.

    A call with `labels` then returns logits of shape `[batch, sequence, 0]`. Calls without labels are unchanged, and
    so, unless `in_eval` is set, are calls in eval mode without gradients, whose logits metrics may need.
    `low_memory` and `skip_ignored` go to `linear_cross_entropy`. A model whose loss this cannot reproduce raises
    `ValueError`. One that becomes so later computes its own loss, with a warning.
    """
    inner = model_inside("fuse_loss", model)
    try:
        plan = _checked_plan(inner)
    except NotUnderstood as reason:
        raise ValueError(f"{NAME}: cannot fuse the loss of {type(inner).__name__}: {reason}") from reason.__cause__
    if "_fused_loss" in vars(inner):
        inner._fused_loss.stop_watching()
    if not _has_our_forward(inner):
        inner._fused_loss = _FusedLoss(inner)
        # Not a hook, since PEFT calls `forward` directly.
        inner.forward = Method(_Forward(type(inner).forward), inner)
    fused = inner.loss_function = inner._fused_loss
    fused.plan, fused.in_eval, fused.low_memory, fused.skip_ignored = plan, in_eval, low_memory, skip_ignored
    if (backbone := inner.get_decoder()) is not inner:
        fused.watch = backbone.register_forward_pre_hook(functools.partial(_notice_bypass, fused.key))
    return model


def unfuse_loss(model: _Model) -> _Model:
    """Undo `fuse_loss`, in place, and return the model. A model that is not fused stays as it is."""
    inner = model_inside("unfuse_loss", model)
    if (fused := vars(inner).get("_fused_loss")) is None:
        return model
    fused.stop_watching()
    if inner.loss_function is fused:
        del inner._loss_function
    # If something has wrapped `forward` again, as accelerate does for autocast, our wrapper stays and passes calls on.
    if isinstance(inner.forward, Method):
        del inner.forward, inner._fused_loss
        if fused.inner_forward is not None:
            inner.forward = fused.inner_forward
    for module in inner.modules():
        restore(module)
    return model
