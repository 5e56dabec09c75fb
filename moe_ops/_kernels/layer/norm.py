"""An RMS norm and the residual sum before it, in one launch each way."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32

from ..._runtime.runner import Config, Runner, block_for, cdiv

# The elements of a tile, unless one row has more. A tile holds whole rows.
_TILE = 2048
# The tiles that share one partial sum of the weight's gradient.
_STEPS = 8


@triton.jit
def _inverse_rms(values: tl.tensor, eps: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / N + eps)


@triton.jit(do_not_specialize=["num_rows"])
def norm_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    rows, cols = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    places, mask = rows * N + cols, (rows < num_rows) & (cols < N)
    values = tl.load(x + places, mask, 0.0).to(tl.float32)
    if addend is not None:
        rounded = (values + tl.load(addend + places, mask, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + places, rounded, mask)
        values = rounded.to(tl.float32)
    gains = tl.load(weight + cols, cols < N, 0.0).to(tl.float32)
    tl.store(out + places, values * _inverse_rms(values, eps, N) * gains, mask)


@triton.jit(do_not_specialize=["num_rows"])
def norm_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    bypass: tl.tensor,
    x_grad: tl.tensor,
    partials: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    STEPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    cta, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BN)[None, :]
    gains = tl.load(weight + cols, cols < N, 0.0).to(tl.float32)
    sums = tl.zeros((BM, BN), tl.float32)
    for step in range(STEPS):
        rows = (cta * STEPS + step) * BM + tl.arange(0, BM)[:, None]
        places, mask = rows * N + cols, (rows < num_rows) & (cols < N)
        values = tl.load(x + places, mask, 0.0).to(tl.float32)
        upstream = tl.load(grad + places, mask, 0.0).to(tl.float32)
        scale = tl.where(rows < num_rows, _inverse_rms(values, eps, N), 0.0)  # `eps` may be 0
        normed, scaled = values * scale, upstream * gains
        result = (scaled - normed * (tl.sum(scaled * normed, 1, keep_dims=True) / N)) * scale
        if bypass is not None:
            result += tl.load(bypass + places, mask, 0.0).to(tl.float32)
        tl.store(x_grad + places, result, mask)
        sums += upstream * normed
    if partials is not None:
        tl.store(partials + cta * N + cols, tl.sum(sums, 0, keep_dims=True), cols < N)


def _config(x: Tensor, steps: int = 1) -> Config:
    width = block_for(x.shape[1], 2 * x.shape[1])
    height = max(_TILE // width, 1)
    return Config(cdiv(x.shape[0], height * steps), dict(BM=height, BN=width), warps=block_for(width // 512, 16, 4))


def norm(run: Runner, arguments: Sequence[Any]) -> dict[str, Tensor]:
    """The norm `out` of `x + addend`, and that `total` if there is an addend. All tensors are contiguous."""
    x, addend, weight, eps = arguments
    results = {name: run.empty_like(x) for name in (["out"] if addend is None else ["out", "total"])}
    tensors = dict(x=x, addend=addend, weight=weight, total=None) | results
    run.launch(norm_kernel, dict(**tensors, num_rows=x.shape[0], eps=eps, N=x.shape[1]), [_config(x)])
    return results


def norm_backward(run: Runner, arguments: Sequence[Any]) -> dict[str, Tensor]:
    """The gradient of the norm's input `x` plus `bypass`, and `partials`, whose sum is a trained weight's gradient."""
    x, grad, bypass, weight, eps, is_trained = arguments
    config = _config(x, steps := _STEPS if is_trained else 1)
    results = dict(x_grad=run.empty_like(x))
    if is_trained:
        results["partials"] = run.empty((config.ctas, x.shape[1]), float32)
    tensors = dict(x=x, weight=weight, grad=grad, bypass=bypass, partials=None) | results
    run.launch(norm_backward_kernel, dict(**tensors, num_rows=x.shape[0], eps=eps, N=x.shape[1], STEPS=steps), [config])
    return results
