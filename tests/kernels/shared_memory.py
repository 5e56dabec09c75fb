"""Compiles the GEMMs ahead of time for each supported card, and checks that they fit its shared memory.

`python -m tests.kernels.shared_memory` covers every case and every autotuning variant, in some minutes.
`--defaults` leaves out the variants, and `--quick` also keeps only the tightest cases.
Capabilities such as `90` select cards.
"""

import os
import sys

os.environ["TRITON_INTERPRET"] = "0"

import torch

import moe_ops

from ..support.ahead_of_time import CARDS, CompilingRunner, compiling

GEMMS = {
    "grouped_mm",
    "block_mm",
    "up_projection",
    "down_backward",
    "wgrad",
    "scaled_wgrad",
    "logit_stats",
    "logit_grad",
}
BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def meta(*shape, dtype=BF16, trained=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def layer(tokens=8192, inner=256, dtype=BF16, master=None, trained=True, **options):
    weights = [meta(8, *shape, dtype=master or dtype, trained=trained) for shape in ((2 * inner, 1024), (1024, inner))]
    ids, x = meta(tokens, 2, dtype=torch.int64), meta(tokens, 1024, dtype=dtype, trained=trained)
    y = moe_ops.experts(x, ids, meta(tokens, 2, dtype=FP32), *weights, **options)
    if trained:
        y.backward(torch.empty_like(y))


def product(out_dtype, trained=False):
    w = meta(8, 1024, 1024, dtype=FP32, trained=trained)
    y = moe_ops.grouped_mm(meta(8192, 1024), w, meta(8, dtype=torch.int32), meta(8, 1024), out_dtype=out_dtype)
    if trained:
        y.backward(torch.empty_like(y))


def scaled(x_scale, w_scale, **options):
    operands = meta(8192, 1024, dtype=FP8), meta(8, 1024, 1024, dtype=FP8).mT
    scales = meta(*x_scale, dtype=FP32), meta(*w_scale, dtype=FP32)
    moe_ops.scaled_grouped_mm(*operands, *scales, meta(8, dtype=torch.int32), meta(8, 1024), **options)


def head(op, *rest, dtype=BF16, bias=None):
    operands = meta(4096, 1024, dtype=dtype), meta(32001, 1024, dtype=dtype), bias
    getattr(torch.ops.moe, op)(*operands, meta(4096, dtype=torch.int64), 30.0, 1.0, *rest)


PER_TOKEN, PER_CLASS = meta(4096, dtype=FP32), meta(32001, dtype=FP32)
TIGHTEST = {
    "fp32 results": lambda: product(FP32, trained=True),
    "exponentials": lambda: head("_logit_exps", PER_TOKEN, 0.0, 32064),
}
OTHERS = {
    "gathered layer": lambda: layer(),
    "permuted layer, master weights": lambda: layer(inner=2048, master=FP32),
    "interleaved layer": lambda: layer(activation="swiglu_oss", inner=2048, up_bias=meta(8, 4096)),
    "ungated layer": lambda: (
        moe_ops.experts(
            meta(8192, 1024),
            meta(8192, 2, dtype=torch.int64),
            meta(8192, 2),
            meta(8, 1000, 1024, trained=True),
            meta(8, 1000, 1024, trained=True).mT,
            activation="gelu",
        )
        .sum()
        .backward()
    ),
    "odd layer": lambda: layer(inner=1100),
    "one token": lambda: layer(tokens=1, trained=False),
    "a few tokens": lambda: layer(tokens=100, trained=False),
    "fp32 layer": lambda: layer(dtype=FP32),
    "fp64 layer": lambda: layer(dtype=torch.float64),
    "fp64 results": lambda: product(torch.float64),
    "added gradient": lambda: moe_ops.grouped_mm_wgrad_(
        meta(8, 1024, 1024, dtype=FP32), meta(8192, 1024), meta(8192, 1024), meta(8, dtype=torch.int32)
    ),
    "bias": lambda: product(BF16),
    "layer with biases": lambda: layer(inner=2048, up_bias=meta(8, 4096, trained=True), down_bias=meta(8, 1024)),
    "biased exponentials": lambda: head("_logit_exps", PER_TOKEN, 0.0, 32064, bias=PER_CLASS),
    "statistics": lambda: head("_logit_stats", None, True, True, None),
    "biased statistics": lambda: head("_logit_stats", PER_CLASS, True, True, None, bias=PER_CLASS),
    "gradient of logits": lambda: head("_logit_grad", None, *[PER_TOKEN] * 5),
    "biased gradient of logits": lambda: head("_logit_grad", PER_CLASS, *[PER_TOKEN] * 5, bias=PER_CLASS),
    "fp32 exponentials": lambda: head("_logit_exps", PER_TOKEN, 0.0, 32064, dtype=FP32),
}
FP8_CASES = {
    "row scales": lambda: scaled((8192, 1), (8, 1, 1024)),
    "row scales, fp32 results": lambda: scaled((8192, 1), (8, 1, 1024), out_dtype=FP32),
    "promoted": lambda: scaled((8192, 1), (8, 1, 1024), use_fast_accum=False),
    "block scales, fp32 results": lambda: scaled((8192, 8), (8, 8, 8), out_dtype=FP32),
    "row recipe": lambda: layer(fp8="row", master=FP32),
    "block recipe": lambda: layer(fp8="block"),
    "fp8, one token": lambda: layer(tokens=1, fp8="row", trained=False),
}


def main(arguments):
    quick = "--quick" in arguments
    failures = 0
    for capability in [int(word) for word in arguments if word.isdigit()] or CARDS:
        card = CARDS[capability]
        cases = TIGHTEST if quick else TIGHTEST | OTHERS | (FP8_CASES if capability >= 89 else {})
        for title, case in cases.items():
            with compiling(
                CompilingRunner(card, tunes=not quick and "--defaults" not in arguments, only=GEMMS)
            ) as compiled:
                case()
            assert compiled, title
            for name, config, binary in compiled:
                residents = config.programs // card.sms
                fits = binary.metadata.shared <= card.shared_memory
                failures += not fits
                features = [word for word in ("wgmma", "tcgen05", "cp.async.bulk.tensor") if word in binary.asm["ptx"]]
                tile = "x".join(str(config.constants[side]) for side in ("BM", "BN", "BK"))
                print(
                    f"sm_{capability} {'fits' if fits else 'TOO LARGE'}: {title}, {name} {tile},",
                    f"{config.stages} stages, {residents} per SM, {binary.metadata.shared} bytes",
                    *features,
                    flush=True,
                )
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) > 0)
