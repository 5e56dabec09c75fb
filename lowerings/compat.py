"""Differences between torch releases."""

from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch._inductor.select_algorithm import autotune_select_algorithm


def select_choice(
    name: str, choices: list[Any], inputs: list[Any], layout: ir.Layout, samples: dict[int, Callable[[Any], Any]]
) -> ir.TensorBox:
    selected = autotune_select_algorithm(name, choices, inputs, layout, input_gen_fns=samples)
    # Releases after 2.11 also return the choice.
    return selected[0] if isinstance(selected, tuple) else selected
