"""TRL's trainers on these ops.

They do not call a model's own loss. SFT, DPO, GRPO, KTO and RLOO score tokens through one private class of TRL's, and
distillation through one private function. `enable` replaces those two, if they are as this module knows them.
"""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._functions import token_scores
from .._ops.dtensor import whole
from .._ops.library import ops
from ._patching import Arguments, Declined

__all__ = ["disable", "enable"]

_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_TRAINERS = {f"{name}Trainer" for name in ("SFT", "DPO", "GRPO", "KTO", "RLOO", "Distillation")}


def _refuse_partitioned_weights() -> None:
    if importlib.import_module("transformers.integrations.deepspeed").is_deepspeed_zero3_enabled():
        raise Declined("under ZeRO-3 the head's weight is partitioned again before backward")


def _unpadded(rows: Tensor | None, vocab_size: int | None) -> Any:
    """A head's weight or bias, without the rows that only pad its vocabulary."""
    rows = whole(rows)
    return rows if rows is None or vocab_size is None else rows[:vocab_size]


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = _OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """TRL has already dropped the ignored tokens wherever the kernels run, so there are none to skip."""
    _refuse_partitioned_weights()
    if support_ids is not None:
        raise Declined("it normalises over the sampler's support rather than the vocabulary")
    weight, bias = _unpadded(weight, vocab_size), _unpadded(bias, vocab_size)
    scores = token_scores(
        hidden, weight, targets, linear_bias=bias, softcap=final_logit_softcapping, logit_scale=logit_scale,
        temperature=temperature, ids=score_ids, mean_logit="mean_logits" in outputs,
        sum_sq_probs="log_sum_sq_probs" in outputs,
    )  # fmt: skip
    return (
        scores.logprob,
        scores.entropy if "entropy" in outputs else None,
        None if scores.sum_sq_probs is None else scores.sum_sq_probs.log(),
        None if scores.mean_logit is None else scores.mean_logit.detach(),
        scores.argmax == targets if "is_top1" in outputs else None,
        scores.id_logprobs,
    )


def _divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the student's summed entropy, and the number of counted tokens."""
    _refuse_partitioned_weights()
    mask = completion_mask.flatten() != 0
    total, entropy = ops._divergence_and_entropy(
        student_hidden_states.flatten(0, -2),
        _unpadded(student_lm_head_weight, vocab_size),
        teacher_hidden_states.flatten(0, -2),
        _unpadded(teacher_lm_head_weight, vocab_size),
        beta=beta,
        temperature=temperature,
        mask=mask,
        reduction="sum",
        linear_bias=_unpadded(student_lm_head_bias, vocab_size),
        softcap=student_final_logit_softcapping,
        logit_scale=student_logit_scale,
        teacher_bias=_unpadded(teacher_lm_head_bias, vocab_size),
        teacher_softcap=teacher_final_logit_softcapping,
        teacher_logit_scale=teacher_logit_scale,
    )
    count = mask.sum()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor), entropy, count


def _preferring(ours: Callable[..., Any], theirs: Callable[..., Any], known: Arguments) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return ours(**known.keywords(arguments, keywords))
        except Declined as reason:
            warnings.warn(f"moe_ops leaves this call to TRL's own head, because {reason}.", stacklevel=2)
        return theirs(*arguments, **keywords)

    return call


class _Function(NamedTuple):
    """As much of an autograd function as TRL uses."""

    apply: Callable[..., Any]


class _Swap(NamedTuple):
    owner: Any
    name: str
    stock: Any
    ours: Any


_swaps: list[_Swap] = []


def _swap(module_name: str, name: str, ours: Callable[..., Any]) -> _Swap:
    module = importlib.import_module(module_name)
    stock = getattr(module, name, None)
    if stock is None:
        raise Declined(f"{module_name} has no {name}")
    if isinstance(stock, type) and issubclass(stock, torch.autograd.Function):
        known = Arguments(stock.forward, ours, skip=1)
        return _Swap(module, name, stock, _Function(_preferring(ours, stock.apply, known)))
    return _Swap(module, name, stock, _preferring(ours, stock, Arguments(stock, ours)))


def _stop_watching(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A model under `fuse_loss` warns when it is trained without that loss. With our head in TRL nothing is lost."""

    @functools.wraps(stock)
    def construct(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        stock(trainer, *arguments, **keywords)
        has_our_head = any(each.__name__ in _TRAINERS for each in type(trainer).__mro__)
        for module in trainer.model.modules() if has_our_head else ():
            if (fused := vars(module).get("_fused_loss")) is not None:
                fused.stop_watching()

    return construct


def enable() -> bool:
    """Put the head of TRL's trainers on these ops, for the whole process, and return whether that was done.

    On a release of TRL that it does not understand, this changes nothing and warns of the reason.
    """
    if _swaps:
        return True
    version = importlib.import_module("trl").__version__
    try:
        found = [
            _swap("trl.trainer.utils", "_ChunkedLogProbFunction", _log_probs),
            _swap("trl.trainer.distillation_trainer", "_chunked_divergence_loss", _divergence),
        ]
        base = importlib.import_module("trl.trainer.base_trainer")._BaseTrainer
        found.append(_Swap(base, "__init__", base.__init__, _stop_watching(base.__init__)))
    except (Declined, ImportError, AttributeError) as reason:
        warnings.warn(f"moe_ops leaves TRL {version} as it is: {reason}.", stacklevel=2)
        return False
    for swap in found:
        setattr(swap.owner, swap.name, swap.ours)
    _swaps.extend(found)
    return True


def disable() -> None:
    """Give TRL its own head back."""
    while _swaps:
        swap = _swaps.pop()
        setattr(swap.owner, swap.name, swap.stock)
