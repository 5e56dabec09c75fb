"""The benchmarked sizes, their random inputs, and the check that comes before any timing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# One line of a table. Its first entry names the table.
Row = dict[str, Any]


class Layer(NamedTuple):
    T: int
    H: int
    I: int
    E: int
    k: int


LAYERS = {
    "qwen3-30b": Layer(16384, 2048, 768, 128, 8),
    "olmoe": Layer(16384, 2048, 1024, 64, 8),
    "fine-7b": Layer(24576, 1536, 256, 128, 8),
    "mixtral": Layer(8192, 4096, 14336, 8, 2),
    "gpt-oss": Layer(16384, 2880, 2880, 32, 4),
    "deepseek-v3": Layer(4096, 7168, 2048, 32, 8),
}
# T, H, V
HEADS = {"qwen3-30b": (16384, 2048, 151936), "llama3-8b": (8192, 4096, 128256), "gemma2-2b": (8192, 2304, 256000)}


def randn(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(scale)


def choices(layer: Layer, *, skewed: bool = False) -> tuple[Tensor, Tensor]:
    """The top-k of random logits. If `skewed`, k / 2 experts take half the rows and an eighth take none."""
    logits = torch.randn(layer.T, layer.E, device="cuda")
    bias = torch.zeros(layer.E, device="cuda")
    if skewed:
        order = torch.randperm(layer.E, device="cuda")
        bias[order[: layer.k // 2]], bias[order[-(layer.E // 8) :]] = 100, -100
    ids = (logits + bias).topk(layer.k).indices
    return ids, logits.gather(1, ids).softmax(1)


def weights(layer: Layer) -> tuple[Tensor, Tensor]:
    return randn(layer.E, 2 * layer.I, layer.H, scale=layer.H**-0.5), randn(
        layer.E, layer.H, layer.I, scale=layer.I**-0.5
    )


def check(what: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 2e-2) -> float:
    """The largest relative error among the results, which must be within the tolerance."""
    errors = [
        float((ours - theirs).norm(dtype=torch.float32) / theirs.norm(dtype=torch.float32))
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    if not all(error <= tolerance for error in errors):
        raise AssertionError(f"{what} disagrees with its baseline: relative errors {errors}")
    return max(errors)
