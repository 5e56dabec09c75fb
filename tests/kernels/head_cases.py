"""A forward and a backward of each of the head's paths on meta tensors, for compiling ahead of time."""

import torch

import moe_ops

T, H, V = 8192, 1024, 32001
BF16, FP32 = torch.bfloat16, torch.float32
CAPPED = dict(softcap=30.0, logit_scale=0.5)


def meta(*shape, dtype=BF16, trained=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def labelled(function, fields=None, *, dtype=BF16, frozen=False, classes=V, **options):
    x, w = meta(T, H, dtype=dtype, trained=True), meta(classes, H, dtype=dtype, trained=not frozen)
    result = function(x, w, meta(T, dtype=torch.int64), **options)
    sum(each.sum() for each in ([getattr(result, name) for name in fields.split()] if fields else [result])).backward()


def loss(**options):
    labelled(moe_ops.linear_cross_entropy, **options)


def scores(fields="logprob", **options):
    labelled(moe_ops.token_scores, fields, **options)


def divergence(dtype=BF16, **options):
    student = meta(512, H, dtype=dtype, trained=True), meta(V, H, dtype=dtype, trained=True)
    teacher = meta(512, 2 * H, dtype=dtype), meta(V, 2 * H, dtype=dtype)
    moe_ops.linear_divergence(*student, *teacher, **options).backward()


QUICK = {
    "skipping loss": lambda: loss(skip_ignored=True),
    "skipping loss, aligned": lambda: loss(skip_ignored=True, classes=V - 1),
    "frozen head": lambda: scores(frozen=True, temperature=0.7),
    "divergence": lambda: divergence(beta=0.5),
}
EVERY_SCORE = dict(mean_logit=True, sum_sq_probs=True)
OTHERS = {
    "plain loss": loss,
    "loss with every option": lambda: loss(z_loss=1e-4, weight=meta(V, dtype=FP32), **CAPPED),
    "skipping loss with a bias": lambda: loss(skip_ignored=True, linear_bias=meta(V, trained=True)),
    "skipping, recomputed": lambda: loss(skip_ignored=True, low_memory=True, linear_bias=meta(V, trained=True)),
    "smoothed, capped": lambda: loss(label_smoothing=0.1, **CAPPED),
    "trained head": scores,
    "every score": lambda: scores("logprob entropy mean_logit", **EVERY_SCORE, **CAPPED),
    "every score, frozen": lambda: scores(frozen=True, skip_ignored=True, **EVERY_SCORE),
    "capped scores": lambda: scores(**CAPPED),
    "capped, frozen": lambda: scores(frozen=True, **CAPPED),
    "fp16 scores": lambda: scores("logprob entropy", dtype=torch.float16, skip_ignored=True),
    "fp32 scores": lambda: scores(dtype=FP32, frozen=True, skip_ignored=True, **EVERY_SCORE, **CAPPED),
    "fp64 loss": lambda: loss(dtype=torch.float64, z_loss=1e-4, skip_ignored=True, **CAPPED),
    "fp64 scores": lambda: scores("logprob entropy", dtype=torch.float64, **EVERY_SCORE, **CAPPED),
    "forward KL": divergence,
    "reverse KL": lambda: divergence(beta=1.0, mask=meta(512, dtype=torch.bool), teacher_bias=meta(V)),
    "capped divergence": lambda: divergence(beta=0.3, teacher_softcap=50.0, **CAPPED),
    "fp32 divergence": lambda: divergence(FP32, beta=1.0, **CAPPED),
    "fp64 divergence": lambda: divergence(torch.float64, beta=0.5),
}
