"""Operands for scaled products, and their float64 values."""

import math

import torch

import moe_ops

from . import reference
from .compare import assert_near

BLOCKS = {"tensor": ((-1, -1), (-1, -1)), "row": ((1, -1), (-1, 1)), "block": ((1, 128), (128, 128))}
# e4m3 keeps four significant bits: about 2.7% per operand, which adds in quadrature over a chain of products.
ONE_PRODUCT, LAYER = 0.05, 0.1


def dequantized(q, scale, block):
    for dim, size in zip((-2, -1), block, strict=True):
        scale = scale if size == -1 else scale.repeat_interleave(size, dim).narrow(dim, 0, q.shape[dim])
    return q.double() * scale.double()


def uneven(*shape, device, spread=8):
    """Rows, and runs of 128 columns, whose sizes differ by orders of magnitude."""
    rows = torch.randint(-spread, spread + 1, (*shape[:-1], 1))
    runs = torch.randint(-2, 3, (math.ceil(shape[-1] / 128),)).repeat_interleave(128)[: shape[-1]]
    return (torch.randn(shape) * 2.0 ** (rows + runs)).to(device)


def scaled_case(recipe, device, rows, depth, cols, ends, *, dtype=torch.float8_e4m3fn, dense_depth=True):
    x_block, w_block = BLOCKS[recipe]
    w = uneven(len(ends), cols, depth, device=device, spread=3).mT
    xq, x_scale = moe_ops.quantize(uneven(rows, depth, device=device), x_block, dtype=dtype)
    wq, w_scale = moe_ops.quantize(w if dense_depth else w.contiguous(), w_block)
    offsets, bias = torch.tensor(ends, device=device), torch.randn(len(ends), cols, device=device)
    x64, w64 = dequantized(xq, x_scale, x_block), dequantized(wq, w_scale, w_block)
    return (xq, wq, x_scale, w_scale, offsets, bias), reference.grouped_mm(x64, w64, offsets, bias.double())


def assert_rows_near(actual, expected, tolerance):
    """Row by row, so that large rows cannot hide the small ones."""
    assert ((actual.double() - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def _led_by_one_term(*shape):
    """The worst case for an accumulator that cuts towards zero: it is large from the first term of each 128 on."""
    data = torch.rand(shape) + 1
    data[..., ::128] *= 60
    return data


ONE_SIGNED = {"mean 2": lambda *shape: torch.randn(shape) + 2, "led by one term": _led_by_one_term}


def check_one_signed_product(recipe, data, device, *, rows, K, cols=256, **options):
    x, w = ONE_SIGNED[data](rows, K).to(device), ONE_SIGNED[data](1, cols, K).to(device).mT
    (xq, x_scale), (wq, w_scale) = map(moe_ops.quantize, (x, w), BLOCKS[recipe])
    result = moe_ops.scaled_grouped_mm(xq, wq, x_scale, w_scale, torch.tensor([rows], device=device), **options)
    assert_near(
        result, dequantized(xq, x_scale, BLOCKS[recipe][0]) @ dequantized(wq, w_scale, BLOCKS[recipe][1])[0], 1e-2
    )


def check_one_signed_gradient(recipe, device, ends, K, cols, dtype=torch.float32):
    """Every group holds each column's peak, and e4m3 then holds all values exactly."""
    x, upstream = (32 * torch.randint(1, 15, (ends[-1], width), device=device).bfloat16() for width in (K, cols))
    last = [end - 1 for end in ends if end]
    x[last], upstream[last] = 448, 448
    x, upstream = x / 256, upstream / 256
    if recipe == "row":
        x = x * 2.0 ** torch.randint(-3, 4, (K,), device=device).bfloat16()
    w = torch.randn(len(ends), cols, K, device=device, dtype=dtype, requires_grad=True)
    y = moe_ops.grouped_mm(x, w.mT, torch.tensor(ends, device=device), fp8=recipe)
    (dw,) = torch.autograd.grad(y, w, upstream)
    for found, start, end in zip(dw, [0, *ends], ends, strict=False):
        assert_near(found, upstream[start:end].double().T @ x[start:end].double(), 1e-2)
    return dw
