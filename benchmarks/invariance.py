"""What the same bits in any batch cost with quantised weights, which are all that `batch_invariant` slows on Hopper."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import moe_ops

from .quantized import FORMATS, ROUTINGS, SHAPE
from .shapes import Row, choices, randn, weights
from .timing import compare_graphed_ms


def _forward(enabled: bool, x: Tensor, routings: Sequence[Sequence[Tensor]], pair: Sequence[Any]) -> list[Tensor]:
    with moe_ops.batch_invariant(enabled):
        return [moe_ops.experts(x, *routing, *pair) for routing in routings]


def switch(formats: Sequence[str] = FORMATS, counts: Sequence[int] = (1, 16, 128, 256)) -> Iterator[Row]:
    """Each size is first checked for the bits that the dequantised weights give in a batch of 16,384."""
    dense, x = weights(SHAPE), randn(SHAPE.T, SHAPE.H)
    routings = [choices(SHAPE) for _ in range(ROUTINGS)]
    for format in formats:
        pair = [moe_ops.quantize_weight(w, format) for w in dense]
        whole = moe_ops.experts(x, *routings[0], *(w.dequantize(x.dtype) for w in pair))
        row: Row = {"table": "Forward with batch_invariant, over its time without", "format": format}
        for tokens in counts:
            given = x[:tokens], [[each[:tokens] for each in routing] for routing in routings], pair
            if not torch.equal(_forward(True, *given)[0], whole[:tokens]):
                raise AssertionError(f"in {format}, {tokens} tokens differ from themselves among {SHAPE.T}")
            ms = compare_graphed_ms({str(on): functools.partial(_forward, on, *given) for on in (False, True)})
            row[f"{tokens} tokens"] = ms["True"] / ms["False"]
        yield row


JOBS: dict[str, Callable[[], Iterator[Row]]] = {"invariance/switch": switch}
