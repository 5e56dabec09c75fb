"""`prequantized`: a model's experts make their fp8 copies once, for all the micro-batches of an optimiser step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._ops.quant.prequantized import prequantize
from .._values.prequantized import Prequantized


class Kind(NamedTuple):
    """Modules that hold experts."""

    # A module's `fp8`, or `None` if it has none or is of another kind.
    recipe: Callable[[Any], str | None]
    # Its weights by name, as `experts` receives them.
    weights: Callable[[Any], dict[str, Any]]


KINDS: list[Kind] = []
_COPIES = "_moe_ops_prequantized"


class _Copies(dict[str, Prequantized]):
    """A module's, by the weight's name. They end with their block, so a copy or a pickle of the module gets none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def with_copies(module: nn.Module, name: str, weight: Any) -> Any:
    """`weight`, with the module's copies of it if it has some. FSDP and PEFT may pass another tensor in each call."""
    copies = getattr(module, _COPIES, None)
    if copies is None or name not in copies:
        return weight
    made = copies[name]
    made.check_version("nn.prequantized", name)
    return Prequantized(weight, made.recipe, made.copies, made.sample, None)


def _copies_in(module: Any, wanted: dict[nn.Module, tuple[Kind, str]]) -> dict[nn.Module, dict[str, Prequantized]]:
    """FSDP2 gathers a module at a time, so that these are copies of what its forward sees."""
    made: dict[nn.Module, dict[str, Prequantized]] = {}
    if wanted.keys().isdisjoint(module.modules()):
        return made
    with contextlib.ExitStack() as stack:
        if hasattr(module, "unshard") and hasattr(module, "reshard"):
            module.unshard()
            stack.callback(module.reshard)
        if module in wanted:
            kind, recipe = wanted[module]
            made[module] = {name: prequantize(weight, recipe) for name, weight in kind.weights(module).items()}
        for child in module.children():
            made |= _copies_in(child, wanted)
    return made


@contextlib.contextmanager
def prequantized(model: nn.Module) -> Iterator[None]:
    """Inside the block, the experts in `model` that have `fp8` use copies from `moe_ops.prequantize`, made on entry.

    Put the micro-batches of one step in it, and the optimiser's step after it. Under FSDP2, every rank must enter.
    """
    wanted = {each: (kind, recipe) for each in model.modules() for kind in KINDS if (recipe := kind.recipe(each))}
    if not wanted:
        raise ValueError(
            f"moe_ops.nn.prequantized: {type(model).__name__} has no experts that run in fp8; set fp8= on the modules "
            "of moe_ops.nn, or in moe_ops.integrations.transformers.register"
        )
    if any(vars(each).get(_COPIES) for each in wanted):
        raise RuntimeError("moe_ops.nn.prequantized: these experts are inside another such block already")
    with torch.no_grad():
        made = _copies_in(model, wanted)
    try:
        for each, copies in made.items():
            setattr(each, _COPIES, _Copies(copies))
        yield
    finally:
        for each in made:
            vars(each).pop(_COPIES, None)
