"""`fuse_loss`: a wrapper around `forward` gives the head the labels, and `loss_function` collects the head's answer."""

import functools
import inspect
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ..._declining import Declined, defaults_of, set_among, warn_once
from ..._patching import Undo, Wrapper, patch_forward, unpatch_forwards, wraps_stock
from ..._pickling import Redo, Unstored
from .._compat import ASSIGNED_LOSS, model_inside
from .._patches.base import Patch
from .._register import registrations
from . import head
from .plan import Plan
from .probe import Probed
from .request import NAME, Request, current, target_of, tell_unfused
from .withheld import withheld, zero_from

_Model = TypeVar("_Model", bound=nn.Module)
_FUSED, _KIND, _WATCH = "_moe_ops_loss", "loss", "watch"
# What runs while `torch.compile` traces takes only constants, so it finds its model by a key.
_BY_KEY: "weakref.WeakValueDictionary[str, _FusedLoss]" = weakref.WeakValueDictionary()
# Any option of transformers' loss that came after those that ours has.
_KNOWN_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")
_NEW_OPTIONS = {name: value for name, value in defaults_of(ForCausalLMLoss).items() if name not in _KNOWN_OPTIONS}
# What transformers' forwards take, and hand to the backbone or the loss function.
_USUAL_ARGUMENTS = (
    "attention_mask", "cache", "cache_position", "cu_seq_lens_k", "cu_seq_lens_q", "ignore_index", "input_ids",
    "inputs_embeds", "labels", "logits_to_keep", "max_length_k", "max_length_q", "num_items_in_batch",
    "output_attentions", "output_hidden_states", "output_router_logits", "past_key_values", "pixel_values",
    "position_ids", "return_dict", "seq_idx", "shift_labels", "token_type_ids", "use_cache",
)  # fmt: skip


class _Watch:
    """Wraps the backbone. Until the first fused call, it looks for training that goes around the fusion."""

    def __init__(self, key: str) -> None:
        self.key, self.is_on = key, True

    def __call__(self, stock: Callable[..., Any], backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_on and backbone.training and torch.is_grad_enabled():
            warn_once(
                NAME + ": the model is being trained without its fused loss, which runs only in a call of the model "
                "with `labels`. A trainer that brings its own head or loss gains nothing from fuse_loss. "
                "For TRL's trainers, call moe_ops.integrations.trl.enable()",
                self.key,
            )
        return stock(backbone, *args, **kwargs)


class _FusedLoss(Unstored):
    """A fused model's `loss_function`. The fusion is in force for as long as it stays that."""

    def __init__(self, module: Any) -> None:
        self.module, self.key = module, uuid.uuid4().hex
        # The `loss_function` that had been assigned to the model, if any.
        self.assigned = vars(module).get(ASSIGNED_LOSS)
        self.options = {"in_eval": False, "low_memory": False, "skip_ignored": True}
        # Whether `fuse_loss` was called, rather than `optimize` alone.
        self.is_users = False
        self.watch, self.probed = _Watch(self.key), Probed()
        # That of the latest tracing, which compiled code reads.
        self.traced_plan: Any = None
        _BY_KEY[self.key] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate: Any = super().__deepcopy__(memo)
        duplicate.key = uuid.uuid4().hex
        return _BY_KEY.setdefault(duplicate.key, duplicate)

    def redo(self) -> Redo:
        if _fused_loss_of(self.module) is None:
            return {}, ()
        # A model that cannot be fused as it is now computes its own loss, and is stored as one that does.
        is_redone = self.is_users and _refusal(self.module) is None
        fuse = [functools.partial(fuse_loss, self.module, **self.options)] if is_redone else []
        return {ASSIGNED_LOSS: self.assigned}, [*registrations(self.module), *fuse]

    def own_function(self) -> Any:
        """What the model's `loss_function` would be now without this."""
        return self.assigned or LOSS_MAPPING.get(getattr(self.module, "loss_type", ""), LOSS_MAPPING["ForCausalLM"])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        own = self.own_function()
        return (_causal_loss if own is ForCausalLMLoss else own)(*args, **kwargs)


def _mismatch(request: Request, given: tuple[Tensor, Tensor | None, int], options: dict[str, Any]) -> str | None:
    """Why the loss that the model asks for is not the one that the head has computed."""
    if unknown := set_among(_NEW_OPTIONS, options, _NEW_OPTIONS):
        return "its loss gets `" + unknown[0] + "`, an argument that moe_ops does not know"
    if given[2] == request.given[2]:
        if given[0] is request.given[0] and given[1] is request.given[1]:
            return None
        # Only a model that copies its labels waits for the GPU here. Compiled code cannot look.
        target = target_of(*given).flatten()
        if not torch.compiler.is_compiling() and torch.equal(target, request.target.flatten().to(target)):
            return None
    return "it changes the labels on their way to its loss"


def _causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    request, count = current.request, num_items_in_batch
    if request is None or request.total is None or logits.shape[-1]:
        return ForCausalLMLoss(logits, labels, vocab_size, count, ignore_index, shift_labels, **kwargs)
    request.mismatch = _mismatch(request, (labels, shift_labels, ignore_index), kwargs)
    total = request.total + zero_from(logits).to(request.total.device)
    if count is None:
        count = (request.target != ignore_index).sum()
    # A batch without a counted label has a loss of 0.
    if isinstance(count, Tensor):
        return total / torch.where(count == 0, 1, count).to(total.device)
    return total / (count or 1)


@torch.compiler.disable
def _follow(fused: _FusedLoss, model: Any) -> Plan:
    """Each call follows the model as it is then. It may be a replica of the one that `fused` was made for."""
    plan = Plan(model, fused.probed)
    fused.probed, fused.watch.is_on = plan.probed, False
    for part in plan.parts if plan.refusal is None else ():
        head.patch_part(part)
    return plan


@torch.compiler.assume_constant_result
def _follow_while_tracing(key: str) -> None:
    fused = _BY_KEY[key]
    fused.traced_plan = _follow(fused, fused.module)


def _request(fused: _FusedLoss, model: Any, arguments: dict[str, Any], defaults: dict[str, Any]) -> Request | str:
    """The request for a call with these arguments, or why there is none."""
    if torch.compiler.is_dynamo_compiling():
        _follow_while_tracing(fused.key)
        if not (plan := fused.traced_plan).is_current(model):
            return "it was replicated or changed while it was being compiled"
    else:
        plan = _follow(fused, model)
    if plan.refusal is not None:
        return plan.refusal
    if fused.own_function() is not ForCausalLMLoss:
        return "its `loss_type` no longer names transformers' causal language-model loss"
    rule = plan.probed
    # The probe runs `forward` with its defaults, so it cannot know what a temperature, say, does to the logits.
    for name in set_among([name for name in arguments if name not in _USUAL_ARGUMENTS], arguments, defaults):
        if rule.is_custom or isinstance(arguments[name], float) or isinstance(defaults.get(name), float):
            return "the call's argument `" + name + "` may change the logits"
    passed = arguments if rule.takes_options else {}
    given = (arguments["labels"], passed.get("shift_labels"), passed.get("ignore_index", -100))
    options = {"logit_scale": rule.scale, "softcap": rule.softcap, "ignore_index": given[2]}
    options.update(low_memory=fused.options["low_memory"], skip_ignored=fused.options["skip_ignored"])
    target, grad_enabled = target_of(*given), torch.is_grad_enabled()
    return Request(fused.key, plan.receivers, given, target, options, rule.vocabulary, grad_enabled)


def _answered(request: Request, stock: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    outer, current.request = current.request, request
    try:
        output = stock(model, *args, **kwargs)
    finally:
        current.request = outer
    if isinstance(output, tuple):
        return tuple(withheld(each) for each in output)
    if isinstance(output, dict) and "logits" in output:
        output["logits"] = withheld(output["logits"])
    return output


@functools.cache
def _wrapper(forward: Callable[..., Any]) -> Wrapper:
    names, defaults = tuple(inspect.signature(forward).parameters)[1:], defaults_of(forward)

    def wrapper(stock: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fused, given = _fused_loss_of(model), dict(zip(names, args, strict=False)) | kwargs
        # With `fused_lm_head`, a wrapper of TRL's within this one runs a head of its own.
        is_asked = fused is not None and given.get("labels") is not None and not kwargs.get("fused_lm_head")
        if not is_asked or not (fused.options["in_eval"] or model.training or torch.is_grad_enabled()):
            return stock(model, *args, **kwargs)
        request = _request(fused, model, given, defaults)
        reason = request if isinstance(request, str) else None
        if isinstance(request, Request):
            output = _answered(request, stock, model, args, kwargs)
            if (reason := request.mismatch) is None:
                return output
            if given.get("past_key_values") is not None:  # which a second run would extend again
                raise RuntimeError(NAME + ": " + reason + "; call unfuse_loss(model), or pass no cache")
        tell_unfused(fused.key, str(reason))
        return stock(model, *args, **kwargs)

    return wrapper


def _fused_loss_of(model: Any) -> Any:
    """The model's `_FusedLoss`, unless it has none or its `loss_function` has been assigned since."""
    fused = model.__dict__.get(_FUSED)
    return fused if model.__dict__.get(ASSIGNED_LOSS) is fused else None


def _refusal(model: Any) -> str | None:
    fused = _fused_loss_of(model)
    if model.get_output_embeddings() is not None:
        if (model.loss_function if fused is None else fused.own_function()) is not ForCausalLMLoss:
            return "its `loss_function` is not transformers' causal language-model loss"
        if not wraps_stock(model, declared=True):
            return "its forward has been replaced by one that does not declare it as `__wrapped__`"
        if "labels" not in inspect.signature(type(model).forward).parameters:
            return "its forward has no argument `labels`"
    return Plan(model, Probed()).refusal


def _install(model: Any) -> _FusedLoss:
    """For a model without a `_refusal`. One that is fused already keeps its options."""
    backbone = model.get_decoder()
    fused = vars(model)[_FUSED] = _fused_loss_of(model) or _FusedLoss(model)
    model.loss_function = fused
    # Not a hook, since PEFT calls `forward` directly.
    patch_forward(model, _KIND, _wrapper(type(model).forward))
    for part in head.parts_of(model.get_output_embeddings()):
        head.patch_part(part)
    if backbone is not model:
        patch_forward(backbone, _WATCH, fused.watch)
    return fused


def fuse_loss(model: _Model, *, in_eval: bool = False, low_memory: bool = False, skip_ignored: bool = True) -> _Model:
    """Make a causal language model compute its loss with `linear_cross_entropy`, in place, and return it.

    A call with `labels` then returns logits of shape `[batch, sequence, 0]`. Calls without labels are unchanged, and
    so, unless `in_eval` is set, are calls in eval mode without gradients, whose logits metrics may need.
    `low_memory` and `skip_ignored` go to `linear_cross_entropy`. A model whose loss this cannot reproduce raises
    `ValueError`. One that becomes so later computes its own loss, with a warning.
    """
    inner = model_inside("fuse_loss", model)
    if (reason := _refusal(inner)) is not None:
        raise ValueError(f"{NAME}: cannot fuse the loss of {type(inner).__name__}: {reason}")
    fused = _install(inner)
    fused.options, fused.is_users = {"in_eval": in_eval, "low_memory": low_memory, "skip_ignored": skip_ignored}, True
    return model


def unfuse_loss(model: _Model) -> _Model:
    """Undo `fuse_loss`, in place, and return the model. A model that is not fused stays as it is."""
    inner = model_inside("unfuse_loss", model)
    if (fused := _fused_loss_of(inner)) is not None:
        del vars(inner)[ASSIGNED_LOSS]
        vars(inner).update({ASSIGNED_LOSS: fused.assigned} if fused.assigned else {})
    vars(inner).pop(_FUSED, None)
    unpatch_forwards(inner, _KIND, _WATCH, head.KIND)
    return model


def _find(model: Any) -> dict[str, Any]:
    found = model.get_output_embeddings()
    return {next((name for name, module in model.named_modules() if module is found), type(model).__name__): model}


def _check(model: Any, _: Any) -> str:
    if (reason := _refusal(model)) is not None:
        raise Declined(reason)
    return "moe_ops.linear_cross_entropy, in calls with labels"


def _is_users(model: Any) -> bool:
    return (fused := _fused_loss_of(model)) is not None and fused.is_users


def _undo(model: Any) -> None:
    if not _is_users(model):
        unfuse_loss(model)


def _apply(model: Any, passed: list[Any]) -> Undo | None:
    if not passed:
        return None
    _install(model)
    return functools.partial(_undo, model)


PATCH = Patch(_KIND, _find, _check, _apply, lambda model: _fused_loss_of(model) is not None, _is_users)
