"""Forward and backward passes of `top_k` and `nn.Router` on meta tensors, for compiling ahead of time."""

import torch

import moe_ops

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LOSSES = dict(balance_loss=0.01, z_loss=0.001)
DEEPSEEK = dict(score="sigmoid", renormalize=True, scale=2.5, num_groups=8, top_groups=4)


def router(tokens=16384, hidden=2048, experts=128, k=8, dtype=BF16, weight=None, masked=False, first=False, **options):
    """The tokens of a `first` layer need no gradient."""
    module = moe_ops.nn.Router(hidden, experts, k, device="meta", dtype=weight or dtype, **options)
    x = torch.empty(tokens, hidden, device="meta", dtype=dtype, requires_grad=not first)
    output = module(x, torch.empty(tokens, device="meta", dtype=torch.bool) if masked else None)
    (output.probs.sum() + output.aux_loss).backward()


def top_k(experts=128, k=8, dtype=BF16, biased=False, given=None, **options):
    logits = torch.empty(4096, experts, device="meta", dtype=dtype, requires_grad=True)
    bias = torch.empty(experts, device="meta") if biased else None
    ids = given and torch.empty(4096, k, device="meta", dtype=given)
    moe_ops.top_k(logits, k, selection_bias=bias, expert_ids=ids, **options)[1].sum().backward()


QUICK = {"router": lambda: (router(renormalize=True, **LOSSES), router(first=True), top_k(8, 2))}
OTHERS = {
    "router, fp32 weight": lambda: router(weight=FP32),
    "router, groups": lambda: router(experts=256, selection_bias=True, masked=True, **DEEPSEEK, **LOSSES),
    "router, fp16": lambda: router(100, 1000, 60, 4, dtype=FP16, score="sqrtsoftplus", **LOSSES),
    "router, fp16 and fp32": lambda: router(4096, experts=8, k=2, dtype=FP16, weight=FP32),
    "router, one token and expert": lambda: router(1, 1, 1, 1, **LOSSES),
    "router, fp64": lambda: router(dtype=torch.float64, selection_bias=True, **LOSSES),
    "top_k, odd groups": lambda: top_k(60, 5, FP32, num_groups=5, top_groups=2),
    "top_k, groups of one": lambda: top_k(8, 2, score="sigmoid", num_groups=8, top_groups=3),
    "top_k, square root": lambda: top_k(384, 6, biased=True, score="sqrtsoftplus", renormalize=True),
    "top_k, given ids": lambda: top_k(given=torch.int64, renormalize=True),
    "top_k, many experts": lambda: top_k(2048, 16),
}
