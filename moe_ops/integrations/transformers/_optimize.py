"""`optimize`: every patch that applies to a model, and a report of them."""

import collections
import functools
import gc
import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PretrainedConfig

from ..._kernels.architectures import architecture_of
from ..._runtime import devices
from .._declining import Declined
from .._patching import SPARINGS, Undo
from .._pickling import Redo, Unstored
from ..peft import linears
from . import _attention, _experts
from ._compat import IMPLEMENTATION, model_inside
from ._loss import model as loss
from ._patches import (
    adapters,
    attention,
    blocks,
    checkpointing,
    experts,
    experts_adapters,
    graphs,
    masks,
    norms,
    padding,
    rotary,
    routers,
)
from ._patches.base import Patch
from ._register import registrations
from ._routing import generation
from ._routing.watch import unwatch

_Model = TypeVar("_Model", bound=nn.Module)
_WHO = "moe_ops.integrations.transformers.optimize"
_RECORD = "_moe_ops_optimized"
# Of those that wrap one `forward`, the earlier lies within the later.
_PARTS = experts, blocks, routers, norms, adapters, rotary, attention
_PATCHES = tuple(each.PATCH for each in (*_PARTS, checkpointing, padding, graphs, masks, loss))
_KINDS = tuple(dict.fromkeys(patch.kind for patch in _PATCHES))
_LIBRARY_PATCHES = (
    _experts.REGISTRATION,
    experts_adapters.PATCH,
    linears.PATCH,
    generation.PATCH,
    _attention.REGISTRATION,
)
# The records of all optimised models. While there is one, the libraries stay patched.
_LIVE: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Entry(NamedTuple):
    name: str  # of the module, within the transformers model
    kind: str  # such as "experts", "router" or "loss"
    optimized: bool
    detail: str  # what it runs on, or why it stays stock


@dataclass(frozen=True)
class Report:
    """What `optimize` did with each block. Printed, layers that fared alike share a line."""

    model: str
    entries: tuple[Entry, ...]
    # For each of the model's devices on which the fastest kernels do not run: what does, and why.
    # And what a packed checkpoint quantises that runs unquantised.
    notes: tuple[str, ...] = ()
    _declined: tuple["collections.Counter[str]", ...] = field(default=(), compare=False)

    @property
    def declined(self) -> dict[str, int]:
        """Why calls so far have run without the graphs of `compile=True`, and how often."""
        return dict(sum(self._declined, collections.Counter()))

    def __str__(self) -> str:
        groups = collections.defaultdict(list)
        for entry in self.entries:
            pattern = "*" if entry.kind in ("norm", "adapter") else re.sub(r"(?<=\.)\d+(?=\.|$)", "*", entry.name)
            groups[entry._replace(name=pattern)].append(entry.name)
        lines = [f"moe_ops on {self.model}:"]
        for entry, names in groups.items():
            where = names[0] if len(names) == 1 else f"{entry.name} ({len(names)})"
            lines.append(f"  {entry.kind:<7} {where}: {'' if entry.optimized else 'stock, because '}{entry.detail}")
        if not any(entry.kind == "experts" for entry in self.entries):
            lines.append("  No experts were found.")
        lines += [f"  Without graphs ({count}), because {reason}." for reason, count in self.declined.items()]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])

    __repr__ = __str__


def _notes(model: nn.Module) -> tuple[str, ...]:
    notes = []
    for device in dict.fromkeys(each.device for each in model.parameters() if not each.is_meta):
        if not (path := devices.path_for(device)).triton:
            notes.append(f"On {device} the ops run as plain PyTorch, because {path.reason}.")
        elif architecture_of(card := devices.card_of(device)).rules and card.no_gluon:
            notes.append(f"On {device} slower kernels run in place of the Gluon ones, because {card.no_gluon}.")
    if parts := vars(model).get("unquantized_parts"):
        notes.append(f"The checkpoint also quantises its {' and '.join(parts)}, which here keep the model's dtype.")
    return tuple(notes)


class _Record(Unstored):
    """What `optimize` has done to a model."""

    def __init__(self, module: Any, exclude: Iterable[str], options: dict[str, bool]) -> None:
        self.module, self.exclude, self.options = module, tuple(exclude), options
        self.undos: list[tuple[Patch, Undo]] = []
        _LIVE.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _LIVE.add(duplicate := super().__deepcopy__(memo))
        return duplicate

    def redo(self) -> Redo:
        model = self.module
        ended = [patch.kind for patch, _ in self.undos if not patch.is_on(model)]
        again = functools.partial(optimize, model, exclude=[*self.exclude, *ended], **self.options)
        return {}, [*registrations(model), again]

    def undo(self) -> None:
        del vars(self.module)[_RECORD]
        _LIVE.discard(self)
        while self.undos:
            self.undos.pop()[1]()


def _excluded(exclude: Iterable[str], loss: bool) -> dict[str, str]:
    """Each kind that is left out, with the reason."""
    kinds = [exclude] if isinstance(exclude, str) or not isinstance(exclude, Iterable) else list(exclude)
    for kind in kinds:
        if kind not in _KINDS:
            raise ValueError(f"{_WHO}: exclude takes the kinds {', '.join(map(repr, _KINDS))}, got {kind!r}")
    return dict.fromkeys(kinds, "it is excluded") | ({} if loss else {"loss": "loss=False was passed"})


def _checked(patch: Patch, model: Any, exclusion: str | None) -> list[tuple[Entry, Any]]:
    found, refusal = patch.find(model), exclusion
    try:
        if found and exclusion is None:
            patch.check_all(model)
    except Declined as reason:
        refusal = str(reason)

    def entry(name: str, module: Any) -> Entry:
        try:
            detail = exclusion or patch.check(model, module)
        except Declined as reason:
            return Entry(name, patch.kind, False, str(reason))
        return Entry(name, patch.kind, refusal is None, refusal or detail)

    return [(entry(name, module), module) for name, module in found.items()]


def optimize(model: nn.Module, *, loss: bool = True, exclude: Iterable[str] = (), compile: bool = False) -> Report:
    """Run a transformers model's experts, routers, norms and loss on fused ops, in place, where they compute the same.

    Padding is skipped, attention plans for no new length, and checkpoints, the rotary embedding and PEFT's adapters on
    linear layers take fewer steps. With `compile`, the layers and the steps of `generate` replay CUDA graphs.

    `model` may be wrapped, by PEFT for instance, before or afterwards. Parameters and state dicts stay as they are.
    `exclude` names kinds to leave alone, as the report names them. `loss=False` excludes the loss, so that calls with
    `labels` still return logits. Print the result to see what each block runs on, and why not where it stays stock.
    """
    inner, excluded = model_inside("optimize", model), _excluded(exclude, loss)
    if not isinstance(compile, bool):
        raise TypeError(f"{_WHO}: compile must be True or False, got {compile!r}")
    # The checks see through an earlier call's patches, so nothing has changed if one of them raises.
    checked, notes = [], _notes(inner)
    for patch in (each for each in _PATCHES if compile or each is not graphs.PATCH):
        # What the user has set up stays, and so is reported.
        exclusion = None if patch.is_users(inner) else excluded.get(patch.kind)
        checked.append((patch, exclusion, _checked(patch, inner, exclusion)))
    if _RECORD in vars(inner):
        vars(inner)[_RECORD].undo()
    record = _Record(inner, excluded, {"compile": True} if compile else {})
    for patch, exclusion, entries in checked:
        undo = None if exclusion else patch.apply(inner, [module for entry, module in entries if entry.optimized])
        record.undos += [] if undo is None else [(patch, undo)]
    vars(inner)[_RECORD] = record  # last, as a pickle redoes a model's attributes in their order
    found = tuple(entry for *_, entries in checked for entry, _ in entries)
    return Report(type(inner).__name__, found, notes, graphs.declined_calls(inner))


def _is_in_use() -> bool:
    """A model that was built from an optimised model's config runs on our experts too, so configs count."""

    def has_users() -> bool:
        configs = (each for each in ([] if _LIVE else gc.get_objects()) if issubclass(type(each), PretrainedConfig))
        return bool(_LIVE) or any(vars(each).get(IMPLEMENTATION) == _experts.NAME for each in configs)

    if not has_users():
        return False
    gc.collect()  # a model that was dropped may linger in a cycle
    return has_users()


def unoptimize(model: _Model) -> _Model:
    """Undo `optimize`, in place, and return the model. What you have set up yourself stays.

    After the last optimised model, PEFT and transformers are as they were, unless `register` has been called.
    """
    if (record := vars(model_inside("unoptimize", model)).get(_RECORD)) is not None:
        record.undo()
        unwatch(record.module)
        if not _is_in_use():
            for patch in (*_LIBRARY_PATCHES, *rotary.PATCHES.values(), *SPARINGS.values()):
                patch.undo()
    return model
