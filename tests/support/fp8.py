"""Operands for scaled products, and their float64 values."""

import math

import torch

import moe_ops

from . import reference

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
