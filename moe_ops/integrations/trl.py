"""TRL's trainers on these ops.

They do not call a model's own loss. SFT, DPO, GRPO, KTO and RLOO score tokens through one private class of TRL's, and
distillation through one private function. `enable` replaces those two, if they are as this module knows them.
"""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._functions import token_scores
from .._ops.common.dtensor import whole
from .._ops.common.library import ops
from ._declining import Arguments, Declined, warn_once
from ._patching import LibraryPatch, Undo, patch_attributes
from ._probing import run_trial

__all__ = ["disable", "enable"]

_TRAINERS = {f"{name}Trainer" for name in ("SFT", "DPO", "GRPO", "KTO", "RLOO", "Distillation")}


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
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: Sequence[str],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None,
) -> tuple[Tensor | None, ...]:
    """TRL has already dropped the ignored tokens wherever the kernels run, so there are none to skip."""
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
    num_items_in_batch: Tensor | int | None,
    student_lm_head_bias: Tensor | None,
    teacher_lm_head_bias: Tensor | None,
    student_logit_scale: float,
    teacher_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_final_logit_softcapping: float | None,
    temperature: float,
    vocab_size: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the student's summed entropy, and the number of counted tokens."""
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


def _preferring(ours: Callable[..., Any], theirs: Any, sample: tuple[Any, ...], results: int) -> Any:
    """Stands in for a function or an autograd function of TRL's, which gives so many results on the sample."""
    is_class = isinstance(theirs, type)
    stock, declared = (theirs.apply, theirs.forward) if is_class else (theirs, theirs)
    known = Arguments(declared, list(inspect.signature(ours).parameters), skip=is_class, optional=["vocab_size"])
    if len(run_trial(stock, *sample)) != results:
        raise Declined(f"{declared.__qualname__} returns other results than expected")
    is_partitioned = importlib.import_module("transformers.integrations.deepspeed").is_deepspeed_zero3_enabled

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if is_partitioned():
                raise Declined("under ZeRO-3 the head's weight is partitioned again before backward")
            return ours(*known(args, kwargs))
        except Declined as reason:
            warn_once("moe_ops leaves a call to TRL's own head, because " + reason.args[0])
        return stock(*args, **kwargs)

    return _Function(call) if is_class else call


class _Function(NamedTuple):
    """As much of an autograd function as TRL uses."""

    apply: Callable[..., Any]


def _stop_watching(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A model under `fuse_loss` warns when it is trained without that loss. With our head in TRL nothing is lost."""

    @functools.wraps(stock)
    def construct(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        stock(trainer, *arguments, **keywords)
        has_our_head = any(each.__name__ in _TRAINERS for each in type(trainer).__mro__)
        for module in trainer.model.modules() if has_our_head else ():
            if (fused := vars(module).get("_moe_ops_loss")) is not None:
                fused.watch.is_on = False

    return construct


def _find(module_name: str, name: str) -> tuple[Any, Any]:
    module = importlib.import_module(f"trl.trainer.{module_name}")
    if getattr(module, name, None) is None:
        raise Declined(f"{module.__name__} has no {name}")
    return module, getattr(module, name)


def _patch() -> list[Undo]:
    utils, scores = _find("utils", "_ChunkedLogProbFunction")
    distillation, divergence = _find("distillation_trainer", "_chunked_divergence_loss")
    _, trainer = _find("base_trainer", "_BaseTrainer")
    x, w = torch.eye(2, device="cpu"), torch.eye(3, 2, device="cpu")
    labels = torch.ones(2, dtype=torch.int64, device="cpu")
    scores = _preferring(_log_probs, scores, (x, w, None, labels, 1.0, 2), 6)
    divergence = _preferring(_divergence, divergence, (x[None], x[None], w, w, labels[None], 0.5), 3)
    return [
        patch_attributes(utils, _ChunkedLogProbFunction=scores),
        patch_attributes(distillation, _chunked_divergence_loss=divergence),
        patch_attributes(trainer, __init__=_stop_watching(trainer.__init__)),
    ]


def _patch_grpo() -> list[Undo]:
    from . import _grpo  # it loads transformers' models

    return _grpo.patch(_find("grpo_trainer", "GRPOTrainer")[1])


_PATCH, _REPLAY = LibraryPatch(_patch), LibraryPatch(_patch_grpo)


def enable(*, replay_routing: bool = False) -> bool:
    """Put the head of TRL's trainers on these ops, for the whole process, and return whether that was done.

    With `replay_routing`, GRPO trains an optimised model on the experts that its rollouts took. The last call decides.
    On a release of TRL that it does not understand, this changes nothing and warns of the reason.
    """
    version = importlib.import_module("trl").__version__
    try:
        _REPLAY.apply() if replay_routing else _REPLAY.undo()
        _PATCH.apply()
    except (Declined, ImportError) as reason:
        _REPLAY.undo()
        warnings.warn(f"moe_ops leaves TRL {version} as it is: {reason}.", stacklevel=2)
        return False
    return True


def disable() -> None:
    """Give TRL its own head back, and GRPO its free routing."""
    _REPLAY.undo()
    _PATCH.undo()
