"""One table of sample calls per op. It drives the checks of values, gradients, `opcheck` and compilation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from moe_ops._values.activations import ACTIVATIONS

from . import reference


@dataclass
class Maker:
    """Random inputs of one dtype on one device."""

    dtype: torch.dtype
    device: str

    def data(self, *shape, scale=1.0, dtype=None, transposed=False):
        stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        tensor = (torch.randn(stored, dtype=torch.float64) * scale).to(self.device, dtype or self.dtype)
        return (tensor.mT if transposed else tensor).requires_grad_()

    def probs(self, *shape):
        dtype = torch.promote_types(self.dtype, torch.float32)
        return torch.rand(shape, dtype=dtype).to(self.device).requires_grad_()

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def ids(self, tokens, top_k, experts):
        """Some are dropped, on both sides of the range, and expert 1 gets none."""
        ids = torch.randint(-1, experts + 1, (tokens, top_k))
        return ids.masked_fill(ids == 1, 0).to(self.device)

    def maps(self, tokens, top_k, experts, align=1):
        row_of_slot, slot_of_row, _, _ = reference.route(self.ids(tokens, top_k, experts), experts, align)
        slot_of_row += [-1] * (tokens * top_k + experts * (align - 1) - len(slot_of_row))
        return self.ints(row_of_slot).view(tokens, top_k), self.ints(slot_of_row)

    def labels(self, shape, vocabulary):
        labels = torch.randint(vocabulary, shape)
        labels.view(-1)[1::4] = -100
        return labels.to(self.device)


@dataclass
class Case:
    """`make` takes a `Maker` and returns the arguments of `torch.ops.moe.<op>`, positional and by keyword."""

    op: str
    name: str
    make: Callable
    kernels: tuple

    def __str__(self):
        return f"{self.op}-{self.name}"

    @property
    def function(self):
        return getattr(torch.ops.moe, self.op)

    @property
    def reference(self):
        return getattr(reference, self.op)


def _permute(tokens, top_k, width, align=1, transposed=False):
    return lambda m: ((m.data(tokens, width, transposed=transposed), *m.maps(tokens, top_k, 4, align)), {})


def _unpermute(tokens, top_k, width, align=1, weighted=True):
    def make(m):
        maps = m.maps(tokens, top_k, 4, align)
        return (m.data(len(maps[1]), width), *maps, m.probs(tokens, top_k) if weighted else None), {}

    return make


def _grouped_mm(rows, depth, cols, ends, *, transposed=False, bias=False, **options):
    def make(m):
        w = m.data(len(ends), depth, cols, scale=max(depth, 1) ** -0.5, transposed=transposed)
        return (m.data(rows, depth), w, m.ints(ends), m.data(len(ends), cols) if bias else None), options

    return make


def _experts(tokens, width, inner, activation="swiglu", *, experts=4, top_k=2, bias=False, transposed=False, **options):
    def make(m):
        up = inner * ACTIVATIONS[activation].inputs
        w_up = m.data(experts, up, width, scale=width**-0.5, transposed=transposed)
        w_down = m.data(experts, width, inner, scale=inner**-0.5, transposed=transposed)
        biases = dict(up_bias=m.data(experts, up), down_bias=m.data(experts, width)) if bias else {}
        args = m.data(tokens, width), m.ids(tokens, top_k, experts), m.probs(tokens, top_k), w_up, w_down
        return args, dict(activation=activation, **biases, **options)

    return make


def _head(shape, width, vocabulary, *, bias=False, classes=False, scale=1.0, **options):
    def make(m):
        extra = {"linear_bias": m.data(vocabulary)} if bias else {}
        if classes:
            extra["weight"] = m.probs(vocabulary).detach()
        w = m.data(vocabulary, width, scale=scale * width**-0.5)
        return (m.data(*shape, width), w, m.labels(shape, vocabulary)), extra | options

    return make


def _chunks(m):
    return (m.data(23, 2, 5), m.ints([4, 0, 9, 7], torch.int64), m.ints([2, 3, 1, 0])), {}


_MOVES = ("permute", "unpermute")
_GEMM = ("schedule", "grouped_mm", "wgrad")
_LAYER = ("route", "up_projection", "unpermute", "activation_gradient", *_GEMM)
_PERMUTED_LAYER = ("permute", "up_projection", *_GEMM)
_THREE_PRODUCTS = ("logit_stats", "finish_exps", "scale_rows")
_FOUR_PRODUCTS = ("logit_stats", "merge_stats", "logit_grad")
_LOSS = "linear_cross_entropy"
_EVERY_OPTION = dict(bias=True, classes=True, softcap=2.5, logit_scale=1.5, z_loss=0.01)

CASES = [
    Case("permute", "padded", _permute(19, 3, 40, align=8), _MOVES),
    Case("permute", "wide", _permute(5, 2, 1100, transposed=True), _MOVES),
    Case("permute", "empty", _permute(0, 2, 8, align=4), ()),
    Case("permute_probs", "padded", lambda m: ((m.probs(19, 3), *m.maps(19, 3, 4, 8)), {}), _MOVES),
    Case("unpermute", "weighted", _unpermute(19, 3, 40, align=8), _MOVES),
    Case("unpermute", "summed", _unpermute(7, 11, 600, weighted=False), _MOVES),
    Case("unpermute", "empty", _unpermute(0, 2, 8, align=4), ()),
    Case("sort_chunks", "rank3", _chunks, ("chunk_maps", *_MOVES)),
    Case("grouped_mm", "ragged", _grouped_mm(330, 96, 272, [0, 140, 140, 141, 300], bias=True), (*_GEMM, "group_sum")),
    Case("grouped_mm", "transposed", _grouped_mm(300, 320, 136, [170, 300], transposed=True), _GEMM),
    Case("grouped_mm", "odd", _grouped_mm(21, 9, 13, [4, 4, 19], transposed=True, bias=True), _GEMM),
    Case("grouped_mm", "few_rows", _grouped_mm(6, 160, 80, [1, 1, 3, 6], transposed=True), _GEMM),
    Case("grouped_mm", "no_groups", _grouped_mm(9, 16, 16, [0, 0], bias=True), _GEMM),
    Case("grouped_mm", "empty", _grouped_mm(0, 16, 8, [0, 0], bias=True), ()),
    Case("experts", "large", _experts(150, 80, 136), _LAYER),
    Case("experts", "wide", _experts(12, 16, 1032, experts=3), _PERMUTED_LAYER),
    Case("experts", "wide_and_long", _experts(120, 16, 520, "relu2", experts=3, bias=True), _PERMUTED_LAYER),
    Case("experts", "transposed", _experts(90, 32, 48, bias=True, transposed=True), (*_LAYER, "group_sum")),
    Case("experts", "odd", _experts(11, 9, 7, top_k=3, bias=True, capacity=4), _LAYER),
    Case("experts", "oss", _experts(70, 24, 40, "swiglu_oss", bias=True, transposed=True, alpha=1.5), _LAYER),
    *(Case("experts", name, _experts(14, 16, 24, name), _LAYER) for name in ACTIVATIONS),
    Case("experts", "empty", _experts(0, 16, 8, bias=True), ()),
    Case(_LOSS, "kept", _head((2, 20), 48, 300), _THREE_PRODUCTS),
    Case(_LOSS, "summed", _head((150,), 16, 530, reduction="sum"), _THREE_PRODUCTS),
    Case(_LOSS, "options", _head((37,), 9, 77, **_EVERY_OPTION), _THREE_PRODUCTS),
    Case(_LOSS, "huge_logits", _head((24,), 32, 600, scale=25.0), _THREE_PRODUCTS),
    Case(_LOSS, "smoothed", _head((37,), 16, 300, label_smoothing=0.2, **_EVERY_OPTION), _FOUR_PRODUCTS),
    Case(_LOSS, "per_token", _head((3, 11), 24, 70, reduction="none", label_smoothing=0.1), _FOUR_PRODUCTS),
    Case(_LOSS, "low_memory", _head((140,), 16, 520, low_memory=True), _FOUR_PRODUCTS),
    Case(_LOSS, "empty", _head((0,), 16, 20, bias=True), ()),
    Case("token_logprobs", "long", _head((40,), 16, 25000, scale=2.0), _FOUR_PRODUCTS),
    Case("token_logprobs", "options", _head((3, 5), 9, 41, bias=True, softcap=3.0, logit_scale=0.7), _FOUR_PRODUCTS),
    Case("token_logprobs", "high_cap", _head((3, 5), 9, 41, softcap=1e6), _FOUR_PRODUCTS),
    Case("token_logprobs", "empty", _head((2, 0), 16, 20), ()),
]


def case(name):
    return next(each for each in CASES if str(each) == name)
