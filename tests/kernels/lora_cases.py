"""Forward and backward passes with adapters on meta tensors, for `shared_memory.py` to compile."""

import functools

import torch

import moe_ops

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
T, H, E = 8192, 1024, 8


def meta(*shape, dtype=BF16, trained=True):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def adapter(cols, depth, rank, dtype):
    """Laid out as PEFT's are."""
    return moe_ops.LoRA(meta(E, rank, depth, dtype=dtype), meta(cols, rank, E, dtype=dtype).permute(2, 0, 1), 2.0)


def layer(tokens=T, inner=256, ranks=(16, 16), dtype=BF16, transposed=False, **options):
    shapes, wide = ((2 * inner, H), (H, inner)), torch.promote_types(dtype, FP32)
    weights = [meta(E, *(shape[::-1] if transposed else shape), dtype=dtype, trained=False) for shape in shapes]
    up, down = (adapter(*shape, rank, wide) if rank else None for shape, rank in zip(shapes, ranks, strict=True))
    inputs = (
        meta(tokens, H, dtype=dtype),
        meta(tokens, 2, dtype=torch.int64, trained=False),
        meta(tokens, 2, dtype=wide),
    )
    weights = [each.mT if transposed else each for each in weights]
    with torch.set_grad_enabled(tokens > 16):
        y = moe_ops.experts(*inputs, *weights, up_lora=up, down_lora=down, **options)
    if y.requires_grad:
        y.backward(torch.empty_like(y))


def product():
    offsets, lora = meta(E, dtype=torch.int32, trained=False), adapter(H, H, 8, BF16)
    y = moe_ops.grouped_mm(meta(T, H), meta(E, H, H, trained=False), offsets, meta(E, H), lora=lora, out_dtype=FP32)
    y.backward(torch.empty_like(y))


QUICK = {"adapted layer": layer}
OTHERS = {
    "adapted wide layer": functools.partial(layer, inner=2304, ranks=(256, 40)),
    "adapted GPT-OSS layer": functools.partial(layer, inner=2880, transposed=True, activation="swiglu_oss"),
    "adapted transposed layer": functools.partial(layer, ranks=(64, 1), transposed=True),
    "adapted small step": functools.partial(layer, tokens=100),
    "adapted tiny step": functools.partial(layer, tokens=20, ranks=(0, 128)),
    "adapted token": functools.partial(layer, tokens=1, ranks=(16, 256)),
    "adapted token in fp32": functools.partial(layer, tokens=1, ranks=(64, 3), dtype=FP32),
    "adapted token in fp64": functools.partial(layer, tokens=1, ranks=(64, 3), dtype=FP64),
    "adapted fp32 layer": functools.partial(layer, ranks=(256, 16), dtype=FP32),
    "adapted fp64 layer": functools.partial(layer, ranks=(256, 16), dtype=FP64),
    "adapted product": product,
}
