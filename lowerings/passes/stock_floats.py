"""Makes constants of a model's settings, which `dynamic=True` leaves symbolic like every other float.

Inductor then compiles anew for each value of such a float, so one that may follow a schedule must stay as it is.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo import config
from torch.fx import Node
from torch.fx.node import map_arg

from .nodes import is_tensor, name_of, value_of
from .stock_product import PRODUCTS

_ENDS = (*PRODUCTS, "linear", "matmul", "mm")


def _steps_before(last: Node, depth: int = 8) -> set[Node]:
    """The products with numbers and the clamps between `last` and the matrix product before it."""
    near, steps = set(last.all_input_nodes[:1]), set()
    for _ in range(depth):
        near = {node for node in near if is_tensor(node) and name_of(node) not in _ENDS}
        near = {node for node in near if value_of(node).is_floating_point()}
        steps |= {node for node in near if name_of(node) in ("mul", "truediv", "div", "clamp")}
        near = {source for node in near for source in node.all_input_nodes}
    return steps


def _pin(steps: Iterable[Node], named: str = "") -> None:
    """Dynamo names an input after the attributes through which it was reached."""

    def pinned(argument: Node) -> Any:
        value = value_of(argument)
        is_known = isinstance(value, torch.SymFloat) and value.node.hint is not None
        is_named = not named or any(named in each.name for each in argument.all_input_nodes)
        return float(value) if is_known and is_named else argument

    # Without `dynamic=True`, a float is symbolic because it has changed.
    for node in () if config.assume_static_by_default else steps:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), pinned)


def pin_activation(product: Node) -> None:
    """`alpha` and `limit`. Inductor fixes the bound of a clamp in any case."""
    steps = _steps_before(product)
    if any(name_of(node) == "clamp" for node in steps):
        _pin(steps)


def pin_logits(loss: Node) -> None:
    """A scale and a soft cap that come from a model's config."""
    _pin(_steps_before(loss), named="_config_")
