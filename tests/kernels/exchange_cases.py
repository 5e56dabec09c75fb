"""The exchanges' launches, for `shared_memory.py`. Their ops need a group of ranks, so these are the bare programs."""

import torch

from moe_ops._kernels.parallel import symmetric

from ..support.ahead_of_time import plan

W, T, H, k = 8, 4096, 2048, 8


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def exchange():
    rows, ids, probs = (meta(W * T, n, dtype=dtype) for n, dtype in ((H, torch.bfloat16), (k, torch.int32), (k, None)))
    inbox = rows, ids, probs, meta(W, dtype=torch.int64)
    plan(symmetric.send, rows[:T], ids[:T].long(), probs[:T], 16, 3, *inbox)
    plan(symmetric.collect, rows.dtype, True, *inbox)
    plan(symmetric.send_back, rows, ids, True, probs, probs, 3, *inbox)
    plan(symmetric.sum_up, ids[:T].long(), 16, rows.dtype, True, *inbox)
    plan(symmetric.agree, meta(1), inbox[3])
    torch.ops.moe._dequantize(meta(T, H, dtype=torch.float8_e4m3fn), meta(T, H // 128, dtype=None), 128, rows.dtype)


QUICK, OTHERS = {"exchange": exchange}, {}
