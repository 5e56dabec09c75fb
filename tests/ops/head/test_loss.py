"""The loss: ignored and bad labels, upstream gradients, precision, and its chunk loops."""

import math

import pytest
import torch

import moe_ops
from moe_ops._ops.head import logits, summed_loss
from moe_ops._plain import loss as plain_loss

from ...support import HAS_GPU, reference, samples
from ...support.cases import case
from ...support.compare import TOLERANCE, assert_matches, assert_near, in_float64, trained
from ...support.launches import unchecked_values
from ...support.paths import op_calls_in
from ...support.samples import T, V, every_loss, is_zero, unfused

BF16 = TOLERANCE[torch.bfloat16]


@every_loss
def test_ignored_labels_and_an_uneven_upstream_gradient(way, loss):
    """Token `i` has upstream gradient `i`, and a reduced loss has 3."""
    make = way.maker()
    arguments = samples.head_arguments(make, make.labels((T,), V))
    wide = in_float64(arguments)
    result, expected = way(loss)(*arguments), unfused(loss)(*wide)
    upstream = torch.arange(T, device=way.device).float() if result.ndim else result.new_tensor(3)
    gradients = torch.autograd.grad(result, trained(arguments), upstream)
    assert_near(result, expected, TOLERANCE[torch.float32])
    for ours, theirs in zip(gradients, torch.autograd.grad(expected, trained(wide), upstream.double()), strict=True):
        assert_near(ours, theirs, BF16)
    ignored = arguments[2] == -100
    assert is_zero(gradients[0][ignored], *([result[ignored]] if result.ndim else []))
    way.assert_ran("logit_stats", "finish_exps" if loss is samples.mean_loss else "logit_grad")


@every_loss
@pytest.mark.parametrize("label", [V, -1, 2**32])
def test_a_bad_label_raises_on_the_cpu_and_is_nan_on_a_gpu(way, loss, label):
    labels = torch.randint(V, (T,))
    labels[3] = label
    arguments = samples.head_arguments(way.maker(), labels)
    if way.device == "cpu":
        with pytest.raises(
            ValueError, match=rf"target must hold labels in \[0, {V}\) or ignore_index = -100, got {label}"
        ):
            way(loss)(*arguments)
        if way.name == "compiled":
            # The check is part of the compiled code, which goes on to the kernels once the label is good.
            assert "_checked_labels" in op_calls_in(way.graphs[-1])
            arguments[2][3] = 0
            assert_near(way(loss)(*arguments), unfused(loss)(*in_float64(arguments)), TOLERANCE[torch.float32])
            way.assert_ran("logit_stats")
            return
    with unchecked_values():
        result = way(loss)(*arguments)
    assert result.isnan().nonzero().tolist() == ([[3]] if result.ndim else [[]])
    assert torch.autograd.grad(result.sum(), arguments[1])[0].isnan().any()
    way.assert_ran("logit_stats")


def test_small_fp16_gradients_survive(eager):
    """A logit's gradient is `1 / (tokens * vocabulary)` times the upstream one, and fp16 ends at 2**-24.

    On a GPU the first factor alone is below that. The CPU gets a smaller problem, where their product is.
    """
    tokens, vocabulary, upstream = (4096, 32768, 1024) if eager.device == "cuda" else (128, 512, 2**-10)
    x = torch.ones(tokens, 16, dtype=torch.float16, device=eager.device)
    w = x.new_zeros(vocabulary, 16).requires_grad_()
    (upstream * moe_ops.linear_cross_entropy(x, w, x.new_zeros(tokens, dtype=torch.int64))).backward()
    assert (w.grad[1:] == upstream / vocabulary).all()
    eager.assert_ran("logit_grad")


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Returns a function that sets the tokens per chunk in all of the loss's loops."""

    def shrink(tokens):
        monkeypatch.setattr(summed_loss, "_chunk_rows", lambda x: tokens)
        monkeypatch.setattr(logits, "_SLICE_TOKENS", tokens)
        monkeypatch.setattr(logits, "_SLICE_BYTES", 1)
        monkeypatch.setattr(plain_loss, "_CHUNK_ELEMENTS", 1 << 12)

    return shrink


@pytest.mark.parametrize("low_memory", [False, True])
def test_sums_over_chunks_are_fp32(eager, tiny_chunks, low_memory):
    """Each chunk adds 1, so a bf16 sum would stick at 256."""
    tiny_chunks(2)
    x = torch.ones(1024, 8, dtype=torch.bfloat16, device=eager.device)
    w = x.new_zeros(2, 8).requires_grad_()
    labels = x.new_zeros(len(x), dtype=torch.int64)
    if eager.name == "triton" and not HAS_GPU:
        # 512 launches take too long in the interpreter. One heavy token puts the sum at 256 at once.
        x, labels = x[:18].clone(), labels[:18]
        x[0], x[1] = 512, 0
    moe_ops.linear_cross_entropy(x, w, labels, reduction="sum", low_memory=low_memory).backward()
    assert w.grad[1].tolist() == [x[:, 0].double().sum().item() / 2] * 8
    eager.assert_ran("logit_stats")


@pytest.mark.parametrize(
    ("name", "chunk", "dtype"),
    [
        ("linear_cross_entropy-summed", 64, torch.bfloat16),
        ("linear_cross_entropy-options", 16, torch.float32),
        ("linear_cross_entropy-smoothed", 20, torch.bfloat16),
        ("linear_cross_entropy-smoothed", 20, torch.float16),
        ("linear_cross_entropy-low_memory", 1000, torch.bfloat16),
    ],
    ids=str,
)
def test_many_chunks(eager, tiny_chunks, name, chunk, dtype):
    tiny_chunks(chunk)
    sample = case(name)
    assert_matches(sample.function, sample.reference, *sample.make(eager.maker(dtype)), tolerance=TOLERANCE[dtype])
    looped = "finish_exps" if "finish_exps" in sample.kernels else "logit_grad"
    assert eager.launched.count(looped) >= (2 if eager.name == "triton" else 0)
    eager.assert_ran(*sample.kernels)


def test_classes_masked_by_a_bias_of_minus_infinity(eager):
    """Whole tiles are masked too. The results are those of the head without these classes."""
    make = eager.maker()
    kept = make.ints([*range(300, 400, 3), 529], torch.int64)
    x, w, bias, labels = (
        make.data(40, 16),
        make.data(530, 16, scale=0.25),
        make.data(530),
        make.labels((40,), len(kept)),
    )

    def results(api, x, w, labels, bias):
        return *api.token_logprobs(x, w, labels, linear_bias=bias)[:3], samples.mean_loss(x, w, labels, bias, api)

    def masked(x, w, bias):
        biases = torch.full_like(bias, -math.inf).index_copy(0, kept, bias[kept])
        return results(moe_ops, x, w, torch.where(labels < 0, labels, kept[labels.clamp(min=0)]), biases)

    def removed(x, w, bias):
        return results(reference, x, w[kept], labels, bias[kept])

    assert_matches(masked, removed, (x, w, bias), tolerance=BF16)
    eager.assert_ran("finish_exps", "logit_grad")


@pytest.mark.parametrize("tied", [[7, 9], [255, 256, 529], [300, 529], [529], range(530)], ids=str)
def test_argmax_takes_the_lowest_of_a_tie(eager, tied):
    x, w = (torch.zeros(rows, 16, dtype=torch.bfloat16, device=eager.device) for rows in (40, 530))
    bias = torch.full_like(w[:, 0], -3)
    bias[list(tied)] = -1
    stats = moe_ops.token_logprobs(x, w, x.new_zeros(40, dtype=torch.int64), linear_bias=bias)
    assert stats.argmax.tolist() == [tied[0]] * 40
    eager.assert_ran("merge_stats")


def test_ignore_index_may_be_a_class(eager):
    x, w, labels, bias = samples.head_arguments(eager.maker(), torch.arange(T) % V)
    arguments, options = (x, w, labels.to(torch.uint8)), dict(linear_bias=bias, ignore_index=0)
    assert_matches(moe_ops.linear_cross_entropy, reference.linear_cross_entropy, arguments, options, tolerance=BF16)
    eager.assert_ran("finish_exps")
