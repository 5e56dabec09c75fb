"""TRL's GRPO on the routing of its own rollouts.

Each sequence's ids are a column of the trainer's batch, so they are shuffled, split and reused with it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ._declining import Declined
from ._patching import Undo, patch_attributes
from .transformers import record_routing, replay_routing

COLUMN, _ROLLOUTS = "routed_experts", "_moe_ops_rollouts"
# A trainer's attributes that sample in another way than by one call of the model's `generate`.
_OTHER_SAMPLERS = ("use_vllm", "use_transformers_continuous_batching", "rollout_func", "tools", "environment_factories")


def _replaying(trainer: Any, sequences: list[Tensor], lengths: Tensor) -> contextlib.AbstractContextManager[None]:
    """`lengths` are those by the masks, from which `mask_truncated_completions` removes whole completions."""
    return replay_routing(trainer.model, [ids[:size] for ids, size in zip(sequences, lengths.tolist(), strict=True)])


def _sample(stock: Callable[..., Any], trainer: Any, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
    with record_routing(trainer.model) as routing:
        results = stock(trainer, prompt_ids, *args, **kwargs)
    vars(trainer)[_ROLLOUTS] = [
        F.pad(ids, (0, 0, 0, 0, 0, len(prompt) + len(completion) - len(ids)), value=-1)
        for ids, prompt, completion in zip(routing.sequences, prompt_ids, results[0], strict=True)
    ]
    return results


def _roll_out(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    for name in _OTHER_SAMPLERS:
        if getattr(trainer, name, None):
            raise NotImplementedError(
                f"moe_ops.integrations.trl: replay_routing=True needs rollouts from one call of the model's generate, "
                f"and this trainer has {name}"
            )
    try:
        return {**stock(trainer, *args, **kwargs), COLUMN: vars(trainer)[_ROLLOUTS]}
    finally:
        vars(trainer).pop(_ROLLOUTS, None)


def _is_policy(trainer: Any, model: Any) -> bool:
    """Under PEFT the reference is the same model, with its adapters off or one named "ref". It routes for itself."""
    if model is not trainer.model or not hasattr(model, "peft_config"):
        return model is trainer.model
    layers = (each for each in model.modules() if hasattr(type(each), "disable_adapters"))
    layer = next((each for each in layers if isinstance(each.disable_adapters, bool)), None)
    return layer is None or not (layer.disable_adapters or layer.active_adapters == ["ref"])


def _score(
    stock: Callable[..., Any],
    trainer: Any,
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """For the old log-probabilities, which are computed before the batch exists."""
    is_old = _ROLLOUTS in vars(trainer) and _is_policy(trainer, model)
    with _replaying(trainer, vars(trainer)[_ROLLOUTS], attention_mask.sum(1)) if is_old else contextlib.nullcontext():
        return stock(trainer, model, input_ids, attention_mask, *args, **kwargs)


def _loss(stock: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if COLUMN not in inputs:
        raise ValueError(
            f"moe_ops.integrations.trl: replay_routing=True needs the batch's {COLUMN!r}, which is missing"
        )
    with _replaying(trainer, inputs[COLUMN], inputs["prompt_mask"].sum(1) + inputs["completion_mask"].sum(1)):
        return stock(trainer, model, inputs, *args, **kwargs)


_METHODS: dict[str, Callable[..., Any]] = {
    "_generate_single_turn": _sample,
    "_generate_and_score_completions": _roll_out,
    "_get_per_token_logps_and_entropies": _score,
    "compute_loss": _loss,
}


def _named(function: Callable[..., Any]) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    return (each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def _method(trainer: type, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    stock, expected = vars(trainer).get(name), list(_named(ours))[2:]
    if stock is None or list(_named(stock))[1 : len(expected) + 1] != expected:
        raise Declined(f"{trainer.__name__} has no {name}({', '.join(expected)})")
    return functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


def patch(trainer: type) -> list[Undo]:
    return [patch_attributes(trainer, **{name: _method(trainer, name, ours) for name, ours in _METHODS.items()})]
