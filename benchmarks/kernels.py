"""Single ops: the grouped products against PyTorch's, and row movement against a device copy."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_ops

from .shapes import LAYERS, Row, check, choices, randn, weights
from .timing import Work, compare_graphed_ms, copy_gb_per_s


def _products(x: Tensor, w: Tensor, offsets: Tensor) -> dict[str, tuple[Work, Work]]:
    """Ours and PyTorch's for each product, called as their backward passes call them."""
    dy = randn(len(x), w.shape[2])
    return {
        "forward": (lambda: moe_ops.grouped_mm(x, w, offsets), lambda: F.grouped_mm(x, w, offs=offsets)),
        "input gradient": (lambda: moe_ops.grouped_mm(dy, w.mT, offsets), lambda: F.grouped_mm(dy, w.mT, offs=offsets)),
        "weight gradient": (
            lambda: torch.ops.moe._wgrad(dy, x, offsets, w.dtype, None, None, 1),
            lambda: F.grouped_mm(dy.T, x, offs=offsets),
        ),
    }


def grouped_mm(name: str) -> Iterator[Row]:
    layer = LAYERS[name]
    offsets = moe_ops.route(choices(layer)[0], layer.E).offsets
    for projection, w in zip(("up", "down"), weights(layer), strict=True):
        x = randn(layer.T * layer.k, w.shape[2])
        row: Row = {"table": "grouped_mm, speed-up over F.grouped_mm", "shape": f"{name} {projection}"}
        for product, (ours, theirs) in _products(x, w.mT, offsets).items():
            check(product, [ours()], [theirs()])
            ms = compare_graphed_ms({"ours": ours, "theirs": theirs}, 2)
            row.setdefault("forward TFLOP/s", 2 * x.numel() * w.shape[1] / ms["ours"] / 1e9)
            row[product] = ms["theirs"] / ms["ours"]
        yield row


def movement(name: str) -> Iterator[Row]:
    """The bytes are each input read once and each output written once."""
    layer = LAYERS[name]
    ids, probs = choices(layer)
    routing = moe_ops.route(ids, layer.E)
    order = ids.flatten().sort(stable=True).indices
    assert torch.equal(routing.slot_of_row.long(), order)
    x, rows = randn(layer.T, layer.H), randn(layer.T * layer.k, layer.H)
    check("permute", [moe_ops.permute(x, routing)], [x[order // layer.k]], 0)
    combined = (rows[routing.row_of_slot.long()] * probs[:, :, None]).sum(1)
    check("unpermute", [moe_ops.unpermute(rows, routing, probs)], [combined], 4e-3)

    works: dict[str, Work] = {
        "permute": lambda: moe_ops.permute(x, routing),
        "permute backward": lambda: moe_ops.unpermute(rows, routing),
        "unpermute": lambda: moe_ops.unpermute(rows, routing, probs),
        "unpermute backward": lambda: torch.ops.moe._unpermute_backward(x, *routing[:2], probs, rows, True),
    }
    row: Row = {"table": "Row movement, share of copy bandwidth", "shape": name}
    for label, ms in compare_graphed_ms(works, 4).items():
        moved = x.nbytes + rows.nbytes * (2 if label == "unpermute backward" else 1)
        row[label] = moved / ms / 1e6 / copy_gb_per_s()
    yield row

    works = {"torch.sort": lambda: ids.flatten().sort(stable=True), "route": lambda: moe_ops.route(ids, layer.E)}
    ms = compare_graphed_ms(works, 10)
    yield {
        "table": "route",
        "shape": name,
        **{f"{label} ms": value for label, value in ms.items()},
        "speed-up": ms["torch.sort"] / ms["route"],
    }
