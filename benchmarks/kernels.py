"""Single ops: the grouped products against PyTorch's, and row movement against a device copy."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_ops

from .shapes import LAYERS, Row, check, choices, randn, weights
from .timing import Work, compare_ms, copy_gb_per_s, graphed


def _backward(output: Tensor, inputs: list[Tensor], upstream: Tensor) -> Work:
    return lambda: torch.autograd.grad(output, inputs, upstream, retain_graph=True)


def _products(x: Tensor, w: Tensor, offsets: Tensor) -> dict[str, tuple[Work, Work]]:
    """Ours and PyTorch's for each product. Only one input at a time asks for a gradient."""
    dy, x_leaf, w_leaf = randn(len(x), w.shape[2]), x.detach().requires_grad_(), w.detach().requires_grad_()
    return {
        "forward": (lambda: [moe_ops.grouped_mm(x, w, offsets)], lambda: [F.grouped_mm(x, w, offs=offsets)]),
        "input gradient": (
            _backward(moe_ops.grouped_mm(x_leaf, w, offsets), [x_leaf], dy),
            lambda: [F.grouped_mm(dy, w.mT, offs=offsets)],
        ),
        "weight gradient": (
            _backward(moe_ops.grouped_mm(x, w_leaf, offsets), [w_leaf], dy),
            lambda: [F.grouped_mm(dy.T, x, offs=offsets).mT],
        ),
    }


def grouped_mm(name: str) -> Iterator[Row]:
    layer = LAYERS[name]
    offsets = moe_ops.route(choices(layer)[0], layer.E).offsets
    for projection, w in zip(("up", "down"), weights(layer), strict=True):
        x = randn(layer.T * layer.k, w.shape[2])
        row: Row = {"table": "grouped_mm, speed-up over F.grouped_mm", "shape": f"{name} {projection}"}
        for product, (ours, theirs) in _products(x, w.mT, offsets).items():
            check(product, ours(), theirs())
            ms = compare_ms({"ours": ours, "theirs": theirs}, runs=6)
            row.setdefault("forward TFLOP/s", 2 * x.numel() * w.shape[1] / ms["ours"] / 1e9)
            row[product] = ms["theirs"] / ms["ours"]
        yield row


def scaled_grouped_mm(name: str) -> Iterator[Row]:
    """The up projection."""
    layer = LAYERS[name]
    offsets = moe_ops.route(choices(layer)[0], layer.E).offsets
    x, w = randn(layer.T * layer.k, layer.H), weights(layer)[0].mT
    works: dict[str, Work] = {}
    for recipe, blocks in {
        "tensor": ((-1, -1), (-1, -1)),
        "block": ((1, 128), (128, 128)),
        "row": ((1, -1), (-1, 1)),
    }.items():
        (xq, x_scale), (wq, w_scale) = moe_ops.quantize(x, blocks[0]), moe_ops.quantize(w, blocks[1])
        works[recipe] = lambda operands=(xq, wq, x_scale, w_scale): moe_ops.scaled_grouped_mm(*operands, offsets)
    works["torch, row"] = lambda: torch._scaled_grouped_mm(
        xq, wq, x_scale[:, 0], w_scale[:, 0], offsets, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    expected = F.grouped_mm(x, w, offs=offsets)
    for recipe, work in works.items():
        check(recipe, [work()], [expected], 0.05)
    ms = compare_ms(works, runs=6)
    yield {
        "table": "scaled_grouped_mm, up projection, TFLOP/s",
        "shape": name,
        **{recipe: 2 * x.numel() * w.shape[2] / value / 1e9 for recipe, value in ms.items()},
        "row speed-up": ms["torch, row"] / ms["row"],
    }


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

    x_leaf, rows_leaf, probs_leaf = (tensor.detach().requires_grad_() for tensor in (x, rows, probs))
    weighted = moe_ops.unpermute(rows_leaf, routing, probs_leaf)
    works: dict[str, Work] = {
        "permute": lambda: moe_ops.permute(x, routing),
        "permute backward": _backward(moe_ops.permute(x_leaf, routing), [x_leaf], rows),
        "unpermute": lambda: moe_ops.unpermute(rows, routing, probs),
        "unpermute backward": _backward(weighted, [rows_leaf, probs_leaf], x),
    }
    row: Row = {"table": "Row movement, share of copy bandwidth", "shape": name}
    for label, ms in compare_ms(works, runs=8).items():
        moved = x.nbytes + rows.nbytes * (2 if label == "unpermute backward" else 1)
        row[label] = moved / ms / 1e6 / copy_gb_per_s()
    yield row

    works = {"torch.sort": lambda: ids.flatten().sort(stable=True), "route": lambda: moe_ops.route(ids, layer.E)}
    ms = compare_ms({label: graphed(lambda work=work: [work() for _ in range(10)]) for label, work in works.items()})
    yield {
        "table": "route, in a CUDA graph",
        "shape": name,
        **{f"{label} ms": value / 10 for label, value in ms.items()},
        "speed-up": ms["torch.sort"] / ms["route"],
    }
