"""Forward and backward passes with quantised weights on meta tensors, for `shared_memory.py` to compile."""

import functools

import torch

import moe_ops

from .lora_cases import BF16, FP32, FP64, E, H, adapter, meta

FORMATS = ("fp8", "int8", "mxfp4", "nvfp4", "int4", "nf4", "mxfp8")


# Beside each format's usual block.
GROUPS = (
    ("fp8", 128),
    ("fp8", 32),
    ("int8", 64),
    ("int4", 16),
    ("int4 with zero points", 32),
    ("int8 with zero points", None),
)


def weight(format, cols, depth, group=None):
    if format.endswith(" with zero points"):
        w = weight(format.split()[0], cols, depth, group)
        return moe_ops.QuantizedWeight(w.format, w.data, w.scale, zero_point=w.scale.to(torch.int8))
    w = moe_ops.quantize_weight(meta(E, cols, depth, trained=False), format)
    return moe_ops.QuantizedWeight(format, w.data, meta(E, cols, depth // group, trained=False)) if group else w


def layer(format, tokens, inner=256, rank=0, dtype=BF16, **options):
    shapes = (2 * inner, H), (H, inner)
    if rank:
        options.update(up_lora=adapter(*shapes[0], rank, FP32), down_lora=adapter(*shapes[1], rank, FP32))
        options.update(up_bias=meta(E, 2 * inner), down_bias=meta(E, H))
    inputs = meta(tokens, H, dtype=dtype), meta(tokens, 2, dtype=torch.int64, trained=False), meta(tokens, 2)
    with torch.set_grad_enabled(tokens > 16):
        y = moe_ops.experts(*inputs, *(weight(format, *shape) for shape in shapes), **options)
    if y.requires_grad:
        y.backward(torch.empty_like(y))


def product(format, rows, group=None):
    offsets = meta(E, dtype=torch.int32, trained=False)
    y = moe_ops.grouped_mm(meta(rows, H), weight(format, H, H, group).mT, offsets)
    y.backward(torch.empty_like(y))


_GPT_OSS = dict(inner=2880, rank=16, activation="swiglu_oss")
QUICK = {
    "quantised product through scratch": functools.partial(product, "nvfp4", 8192),
    "quantised product": functools.partial(product, "mxfp4", 64),
    "quantised product with a decoder": functools.partial(product, "int4", 4608),
}
OTHERS = {
    **{f"{format} token": functools.partial(layer, format, 1) for format in FORMATS},
    **{f"{format} step": functools.partial(layer, format, 512) for format in FORMATS},
    **{f"{format} through scratch": functools.partial(product, format, 8192) for format in FORMATS},
    **{
        f"{format} in groups of {group}, {rows} rows": functools.partial(product, format, rows, group)
        for format, group in GROUPS
        for rows in (64, 4608)
    },
    "quantised tiny step": functools.partial(layer, "int4", 32),
    "quantised GPT-OSS token": functools.partial(layer, "mxfp4", 1, **_GPT_OSS),
    "quantised GPT-OSS step": functools.partial(layer, "mxfp4", 256, **_GPT_OSS),
    "quantised GPT-OSS layer": functools.partial(layer, "mxfp4", 8192, **_GPT_OSS),
    "quantised fp16 step": functools.partial(layer, "int8", 128, dtype=torch.float16),
    "quantised fp32 step": functools.partial(layer, "nf4", 512, dtype=FP32),
    "quantised fp64 step": functools.partial(layer, "fp8", 512, dtype=FP64),
    "quantised fp8 products": functools.partial(layer, "fp8", 8192, fp8="block"),
}
