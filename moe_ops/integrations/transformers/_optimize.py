"""`optimize`: everything that applies to a model, in one call, and an account of it."""

import collections
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from . import _experts
from ._blocks import BLOCKS, swap_block
from ._calls import NotUnderstood, model_inside
from ._head import receivers
from ._linears import fuse_linear_adapters, unmark
from ._loss import fuse_loss, unfuse_loss
from ._masks import drop_causal_masks, keep_masks
from ._norms import swap_norm
from ._peft import runs_on_ours
from ._router_trials import swap_router
from ._swap import check_forward, check_unquantised, unswap, unwrapped
from ._weights import quantized_weights, uses_interface

_Model = TypeVar("_Model", bound=nn.Module)
_NAME = "moe_ops"
_ADAPTED = "one step with its linear layer, in eager calls with one plain LoRA that multiplies in the layer's dtype"


class Entry(NamedTuple):
    name: str  # of the module, within the transformers model
    kind: str  # "experts", "router", "norm", "adapter", "mask" or "loss"
    optimized: bool
    detail: str  # what it runs on, or why it stays stock


@dataclass(frozen=True)
class Report:
    """What `optimize` did with each block. Printed, layers that fared alike share a line."""

    model: str
    entries: tuple[Entry, ...]

    def __str__(self) -> str:
        groups = collections.defaultdict(list)
        for entry in self.entries:
            pattern = "*" if entry.kind in ("norm", "adapter") else re.sub(r"(?<=\.)\d+(?=\.|$)", "*", entry.name)
            groups[entry._replace(name=pattern)].append(entry.name)
        lines = [f"moe_ops on {self.model}:"]
        for entry, names in groups.items():
            where = names[0] if len(names) == 1 else f"{entry.name} ({len(names)})"
            lines.append(f"  {entry.kind:<8}{where}: {'' if entry.optimized else 'stock, because '}{entry.detail}")
        if not any(entry.kind == "experts" for entry in self.entries):
            lines.append("  No experts were found.")
        return "\n".join(lines)

    __repr__ = __str__


@dataclass
class _Changes:
    """What `unoptimize` cannot tell from the modules."""

    # Each transformers model within the model, the outermost first, and its former experts implementation.
    implementations: list[tuple[Any, str]] = field(default_factory=list)
    fused_loss: bool = False


def _attempt(name: str, kind: str, change: Callable[[Any], None], module: Any, runs_on: str) -> Entry:
    try:
        change(module)
    except NotUnderstood as reason:
        return Entry(name, kind, False, str(reason))
    return Entry(name, kind, True, runs_on)


def _on_each_copy(change: Callable[[Any], None]) -> Callable[[Any], None]:
    """PEFT's `modules_to_save` runs copies of a module in its place."""

    def changed(module: Any) -> None:
        for each in receivers(module):
            change(unwrapped(each))

    return changed


def _check_weights(experts: Any) -> None:
    try:
        is_understood = uses_interface(experts) and quantized_weights(experts)
    except NotImplementedError as reason:
        raise NotUnderstood(str(reason)) from reason
    if not is_understood:
        check_unquantised(experts)


def _switch_experts(model: Any, changes: _Changes) -> str | None:
    """Says why, if it does not. The implementation is a setting of the config, so all experts switch or none."""
    experts = [module for module in model.modules() if uses_interface(module)]
    if all(map(runs_on_ours, experts)):
        return None
    if _NAME not in ExpertsInterface():
        _experts.register(_NAME)
    before = [
        (each, each.config._experts_implementation) for each in model.modules() if isinstance(each, PreTrainedModel)
    ]
    try:
        for module in experts:
            _check_weights(module)
        model.set_experts_implementation(_NAME)
    except (NotUnderstood, ValueError, RuntimeError) as reason:
        return str(reason)
    changes.implementations = before
    return None


def _experts_entry(name: str, experts: Any, refusal: str | None) -> Entry:
    try:
        _check_weights(experts)
    except NotUnderstood as reason:
        return Entry(name, "experts", False, str(reason))
    if not uses_interface(experts):
        return Entry(name, "experts", False, f"{type(experts).__name__} does not use transformers' experts interface")
    if not runs_on_ours(experts):
        return Entry(name, "experts", False, refusal or "the model does not let its experts implementation be changed")
    is_fused = not getattr(experts, "has_post_expert_norm", False) and _experts._named_activation(experts) is not None
    runs_on = "moe_ops.experts" if is_fused else "moe_ops.grouped_mm, around the model's own activation"
    formats = dict.fromkeys(w.format for w in quantized_weights(experts).values())
    runs_on += f", on {' and '.join(formats)} weights" if formats else ""
    return _attempt(name, "experts", check_forward, experts, runs_on)


def _optimize_blocks(name: str, block: Any, refusal: str | None) -> Iterator[Entry]:
    """`block` is any module. One that has `experts` is a sparse block, and its `gate` or `router` chooses them."""
    if type(block).__name__ in BLOCKS:
        runs_on, forwards = BLOCKS[type(block).__name__]
        yield _attempt(name, "experts", swap_block, block, runs_on)
        if "router" not in forwards:
            yield _attempt(f"{name}.router", "router", swap_router, unwrapped(block.router), "moe_ops.top_k")
        return
    is_sparse = isinstance(getattr(block, "experts", None), nn.Module)
    for child_name, child in block.named_children():
        path, inner = f"{name}.{child_name}".lstrip("."), unwrapped(child)
        if uses_interface(inner) or (child_name == "experts" and type(inner).__name__ not in BLOCKS):
            yield _experts_entry(path, inner, refusal)
        elif (is_sparse and child_name in ("gate", "router")) or type(inner).__name__.endswith("Router"):
            yield _attempt(path, "router", _on_each_copy(swap_router), child, "moe_ops.top_k")
        elif type(inner).__name__.endswith("RMSNorm") and type(inner) is not nn.RMSNorm:
            yield _attempt(path, "norm", _on_each_copy(swap_norm), child, "F.rms_norm")
        else:
            yield from _optimize_blocks(path, child, refusal)


def _mask_entries(model: Any) -> Iterator[Entry]:
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and drop_causal_masks(module):
            yield Entry(name or type(model).__name__, "mask", True, "left out, in compiled calls that pass none")


def _loss_entry(model: Any, changes: _Changes, wanted: bool) -> Entry:
    head = model.get_output_embeddings()
    name = next((name for name, module in model.named_modules() if module is head), type(model).__name__)
    fused = vars(model).get("_fused_loss")
    is_fused = fused is not None and model.loss_function is fused
    if not wanted and not is_fused:
        return Entry(name, "loss", False, "loss=False was passed")
    kept = {name: getattr(fused, name) for name in ("in_eval", "low_memory", "skip_ignored") if is_fused}
    try:
        fuse_loss(model, **kept)
    except ValueError as reason:
        return Entry(name, "loss", False, str(reason).partition(f"{type(model).__name__}: ")[2] or str(reason))
    changes.fused_loss = not is_fused
    return Entry(name, "loss", True, "moe_ops.linear_cross_entropy, in calls with labels")


def optimize(model: nn.Module, *, loss: bool = True) -> Report:
    """Run a transformers model's experts, routers, norms and loss on fused ops, in place, where they compute the same.

    PEFT's adapters on linear layers take fewer steps, and compiled calls that pass no attention mask go without one.

    `model` may be wrapped, by PEFT for instance, before or afterwards. Parameters and state dicts stay as they are.
    With `loss=False` the loss is left alone, so that calls with `labels` still return logits. Print the result to see
    what each block runs on, and why not where it stays stock.
    """
    inner = model_inside("optimize", model)
    unoptimize(inner)
    changes = inner._moe_ops_changes = _Changes()
    refusal = _switch_experts(inner, changes)
    entries = [*_optimize_blocks("", inner, refusal)]
    entries += [Entry(name, "adapter", True, _ADAPTED) for name in fuse_linear_adapters(inner)]
    return Report(type(inner).__name__, (*entries, *_mask_entries(inner), _loss_entry(inner, changes, loss)))


def unoptimize(model: _Model) -> _Model:
    """Undo `optimize`, in place, and return the model. What was set up before that call stays."""
    inner = model_inside("unoptimize", model)
    changes = vars(inner).pop("_moe_ops_changes", _Changes())
    for module in inner.modules():
        unswap(module)
        unmark(module)
        keep_masks(module)
    if changes.implementations and _NAME in (
        each.config._experts_implementation for each, _ in changes.implementations
    ):
        for each, implementation in changes.implementations:
            each.set_experts_implementation(implementation)
    if changes.fused_loss:
        unfuse_loss(inner)
    return model
