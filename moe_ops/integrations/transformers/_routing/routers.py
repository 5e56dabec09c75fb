"""A model's routers, if all of them can be recorded and replayed."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..._modules import copies_of, unwrapped
from ..._patching import is_in_effect
from .._patches import blocks, experts, routers
from .replay import Layout


def _within(name: str, outer: str) -> bool:
    return not outer or name.startswith(f"{outer}.")


def find_routers(who: str, model: Any) -> tuple[Any, list[str]]:
    """The innermost transformers model that holds all routers, and their names in it, in the model's order."""
    modules = dict(model.named_modules())
    found = {*routers.PATCH.find(model), *(f"{name}.router" for name in blocks.PATCH.find(model))}
    names = [name for name in modules if name in found]
    for name in experts.PATCH.find(model):
        if not any(_within(each, name.rpartition(".")[0]) for each in names):
            raise ValueError(f"{who}: the router of {name} is not one that optimize knows")
    if not names:
        raise ValueError(f"{who}: {type(model).__name__} has no routers")
    models = [name for name, each in modules.items() if isinstance(each, PreTrainedModel)]
    outer = [name for name in models if all(_within(each, name) for each in names)][-1]
    return modules[outer], [name.removeprefix(f"{outer}.") if outer else name for name in names]


def patched_copies(who: str, name: str, router: Any) -> list[Any]:
    """The router, or PEFT's copies of it."""
    copies = [unwrapped(each) for each in copies_of(router)]
    for each in copies:
        if not (is_in_effect(each, routers.PATCH.kind) or is_in_effect(each, blocks.BLOCK)):
            raise ValueError(
                f"{who}: {name} ({type(each).__name__}) does not run on moe_ops.top_k; call optimize(model), whose "
                "report says why a router stays stock"
            )
    return copies


def layout_of(who: str, decoder: Any, names: list[str], found: list[Any]) -> Layout:
    ks = [each.top_k if hasattr(each, "top_k") else each.config.top_k_experts for each in found]
    for name, k in zip(names, ks, strict=True):
        if k != ks[0]:
            raise ValueError(f"{who}: {name} chooses {k} experts and {names[0]} {ks[0]}, but all must choose as many")
    num_experts = max((each if hasattr(each, "num_experts") else each.config).num_experts for each in found)
    layers = decoder._modules.get("layers")
    sparse = [
        int(name.split(".")[1]) for name in names if isinstance(layers, nn.ModuleList) and _within(name, "layers")
    ]
    return Layout(len(names), ks[0], num_experts, len(layers) if len(set(sparse)) == len(names) else None, sparse)
