"""fp8: the layer's step, frozen weights with adapters, and the products, beside DeepGEMM and torchao if installed."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_ops

from .layer import Steps
from .shapes import LAYERS, Row, check, choices, randn, weights
from .timing import Work, compare_ms

_BLOCKS = {"tensor": ((-1, -1), (-1, -1)), "block": ((1, 128), (128, 128)), "row": ((1, -1), (-1, 1))}


def _prequantized(steps: Steps) -> Callable[..., Tensor]:
    copies = [moe_ops.prequantize(w, "block") for w in steps.weights]
    return lambda x, ids, probs, *_: moe_ops.experts(x, ids, probs, *copies, fp8="block")


def step(name: str) -> Iterator[Row]:
    steps = Steps(LAYERS[name])
    routed = choices(steps.layer)
    functions: dict[str, Callable[..., Tensor]] = {"bf16": moe_ops.experts}
    functions |= {recipe: functools.partial(moe_ops.experts, fp8=recipe) for recipe in ("tensor", "row", "block")}
    functions["prequantised"] = _prequantized(steps)
    works = {label: steps.of(function, routed) for label, function in functions.items()}
    expected = works["bf16"]()
    errors = [check(label, work(), expected, 0.1) for label, work in works.items()]
    del expected
    ms = compare_ms(works)
    yield {
        "table": "Expert layer, fp8 step over bf16",
        "shape": name,
        "bf16 ms": ms["bf16"],
        **{label: ms["bf16"] / value for label, value in ms.items() if label != "bf16"},
        "largest error": max(errors),
        **{f"{label} kept MiB": steps.kept_mib(functions[label], routed) for label in ("bf16", "block")},
    }


def frozen(name: str) -> Iterator[Row]:
    """LoRA of rank 16 on both projections."""
    layer = LAYERS[name]
    (ids, probs), x, upstream = choices(layer), randn(layer.T, layer.H), randn(layer.T, layer.H)
    stored = [moe_ops.quantize_weight(w, "fp8") for w in weights(layer)]
    shapes = [shape for w in stored for shape in ((16, w.shape[2]), (w.shape[1], 16))]
    factors = [randn(layer.E, *shape, scale=0.02) for shape in shapes]
    leaves = [each.requires_grad_() for each in (x, probs, *factors)]
    adapters: dict[str, Any] = dict(up_lora=moe_ops.LoRA(*factors[:2]), down_lora=moe_ops.LoRA(*factors[2:]))

    def of(both: list[Any], fp8: str | None) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(moe_ops.experts(x, ids, probs, *both, fp8=fp8, **adapters), leaves, upstream)

    works = {
        "bf16": of([w.dequantize() for w in stored], None),
        "block": of(stored, "block"),
        "prequantised": of([moe_ops.prequantize(w, "block") for w in stored], "block"),
    }
    for label, work in works.items():
        check(label, work(), works["bf16"](), 0.1)
    ms = compare_ms(works)
    speeds = {label: ms["bf16"] / ms[label] for label in ("block", "prequantised")}
    yield {
        "table": "Frozen fp8 weights with LoRA, step over bf16 weights",
        "shape": name,
        "bf16 ms": ms["bf16"],
        **speeds,
    }


def beside_torchao(name: str) -> Iterator[Row]:
    """Every expert has the same number of rows, a multiple of 128, which spares torchao its padding."""
    if not (importlib.util.find_spec("torchao") and importlib.util.find_spec("deep_gemm")):
        return
    from torchao.prototype.blockwise_fp8_training.deepgemm_grouped_kernels import can_use_deepgemm_grouped_training
    from torchao.prototype.moe_training.blockwise_fp8.grouped_mm import _to_fp8_blockwise_then_scaled_grouped_mm

    steps = Steps(LAYERS[name])
    if not can_use_deepgemm_grouped_training(steps.x, torch.bfloat16, 128):
        raise AssertionError("torchao cannot use this DeepGEMM here, and would only emulate its products")
    T, _, _, E, k = steps.layer
    ids = (torch.randperm(T, device="cuda")[:, None] * k + torch.arange(k, device="cuda")) % E
    routed = ids, choices(steps.layer)[1]
    multiply = functools.partial(_to_fp8_blockwise_then_scaled_grouped_mm, pad_token_groups_for_grouped_mm=False)
    activate = torch.compile(lambda hidden: F.silu(hidden.chunk(2, 1)[0]) * hidden.chunk(2, 1)[1])

    def theirs(x: Tensor, ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        """With our routing, permutation and combining around its products."""
        routing = moe_ops.route(ids, E)
        activated = activate(multiply(moe_ops.permute(x, routing), w_up.mT, routing.offsets))
        return moe_ops.unpermute(multiply(activated, w_down.mT, routing.offsets), routing, probs)

    works = {
        "torchao": steps.of(theirs, routed),
        "ours": steps.of(functools.partial(moe_ops.experts, fp8="block"), routed),
    }
    for label, work in works.items():
        check(label, work(), steps.of(moe_ops.experts, routed)(), 0.1)
    ms = compare_ms(works)
    times = {f"{label} ms": value for label, value in ms.items()}
    yield {"table": "Block fp8 step beside torchao", "shape": name, **times, "speed-up": ms["torchao"] / ms["ours"]}


def _deep_gemm(x: Tensor, w: Tensor, offsets: Tensor, expected: Tensor) -> Work:
    """DeepGEMM (github.com/deepseek-ai/DeepGEMM) needs each group padded to 128 rows. That is not timed."""
    import deep_gemm

    counts = offsets.diff(prepend=offsets.new_zeros(1)).long()
    padding = -counts % 128
    experts = torch.arange(len(counts), device="cuda").repeat_interleave(counts)
    places = torch.arange(len(x), device="cuda") + (padding.cumsum(0) - padding)[experts]
    rows = x.new_zeros(len(x) + int(padding.sum()), x.shape[1]).index_copy_(0, places, x)
    layout = torch.full((len(rows),), -1, dtype=torch.int32, device="cuda").index_copy_(0, places, experts.int())
    (xq, x_scale), right = moe_ops.quantize(rows, (1, 128)), moe_ops.quantize(w.mT, (128, 128))
    out = x.new_empty(len(rows), w.shape[2])
    work = functools.partial(
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (xq, x_scale.T.contiguous().T), right, out, layout
    )
    work()
    check("DeepGEMM", [out[places]], [expected], 0.05)
    return work


def product(name: str) -> Iterator[Row]:
    """The up projection."""
    layer = LAYERS[name]
    offsets = moe_ops.route(choices(layer)[0], layer.E).offsets
    x, w = randn(layer.T * layer.k, layer.H), weights(layer)[0].mT
    works: dict[str, Callable[[], Any]] = {}
    for recipe, blocks in _BLOCKS.items():
        (xq, x_scale), (wq, w_scale) = moe_ops.quantize(x, blocks[0]), moe_ops.quantize(w, blocks[1])
        works[recipe] = functools.partial(moe_ops.scaled_grouped_mm, xq, wq, x_scale, w_scale, offsets)
    works["row, fast"] = functools.partial(works["row"], use_fast_accum=True)
    works["torch, row, fast"] = lambda: torch._scaled_grouped_mm(
        xq, wq, x_scale[:, 0], w_scale[:, 0], offsets, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    expected = F.grouped_mm(x, w, offs=offsets)
    for label, work in works.items():
        check(label, [work()], [expected], 0.05)
    if importlib.util.find_spec("deep_gemm"):
        works["DeepGEMM, block"] = _deep_gemm(x, w, offsets, expected)
    ms = compare_ms(works)
    speeds = {label: 2 * x.numel() * w.shape[2] / value / 1e9 for label, value in ms.items()}
    yield {"table": "scaled_grouped_mm, up projection, TFLOP/s", "shape": name, **speeds}
