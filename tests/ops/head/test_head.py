"""Skipped tokens, further statistics, frozen heads, the divergence, run-time options, and what each of them costs."""

import collections

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import moe_ops
from moe_ops._ops.head import divergence, logits, summed_loss

from ...support.compare import TOLERANCE, assert_matches, trained
from ...support.launches import unchecked_values, watching_launches
from . import head_reference as reference

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
RULE = dict(softcap=3.0, logit_scale=1.5, temperature=0.7)
EVERY_SCORE = dict(mean_logit=True, sum_sq_probs=True)


def head(path, shape, dtype=BF16, *, width=16, vocabulary=270, ignored=0.5, frozen=False):
    make = path.maker(dtype)
    labels = torch.randint(vocabulary, shape).masked_fill(torch.rand(shape) < ignored, -100).to(path.device)
    w = make.data(vocabulary, width, scale=2 * width**-0.5)
    return make.data(*shape, width), w.detach() if frozen else w, labels


def sides(path, shape, dtype=BF16, **options):
    teacher_x, teacher_w, labels = head(path, shape, dtype, width=24, frozen=True)
    return (*head(path, shape, dtype, **options)[:2], teacher_x.detach(), teacher_w), labels >= 0


def scores_of(api, names, **options):
    def scores(*arguments, **tensors):
        if api is reference:
            found = reference.token_scores(*arguments, **tensors, **options)
        else:
            found = moe_ops.token_scores(*arguments, **tensors, **options, **EVERY_SCORE)._asdict()
        return [found[name] for name in names.split()]

    return scores


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(summed_loss, "_chunk_rows", lambda x: 48)
    monkeypatch.setattr(divergence, "_chunk_rows", lambda tokens: 16)
    monkeypatch.setattr(logits, "_FROZEN_ROWS", 48)
    monkeypatch.setattr(logits, "_SLICE_BYTES", 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "ignored", "options"),
    [
        ((2, 15), BF16, 0.5, {}),
        ((140,), BF16, 0.5, dict(z_loss=0.01, softcap=3.0, logit_scale=-1.5)),
        ((100,), FP32, 0.0, dict(reduction="sum")),
        ((100,), BF16, 1.0, {}),
        ((0,), BF16, 0.5, {}),
        ((2, 25), BF16, 0.5, dict(reduction="none", label_smoothing=0.1)),
        ((50,), FP16, 0.5, {}),
        ((20,), BF16, 1.0, dict(low_memory=True)),
    ],
    ids=str,
)
def test_a_loss_that_skips_ignored_tokens(eager, small_chunks, shape, dtype, ignored, options):
    arguments = head(eager, shape, dtype, ignored=ignored)
    options = dict(options, skip_ignored=True, linear_bias=eager.maker(dtype).data(270))
    functions = moe_ops.linear_cross_entropy, reference.linear_cross_entropy
    assert_matches(*functions, arguments, options, tolerance=TOLERANCE[dtype])
    if shape == (0,):
        return eager.allow_no_kernel()
    eager.assert_ran("split_product", "wgrad")


def test_a_deep_product_is_split_among_programs(kernels):
    arguments = head(kernels, (20,), vocabulary=1700)
    functions = moe_ops.linear_cross_entropy, reference.linear_cross_entropy
    assert_matches(*functions, arguments, dict(skip_ignored=True), tolerance=TOLERANCE[BF16])
    kernels.assert_ran("split_product", "add_splits")


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["loss", "skipping", "trained", "frozen", "forward", "mixed", "reverse"])
def test_at_full_tiles_without_a_wait_and_with_the_same_bits(kernels, op):
    """Several chunks, several tiles for each program, and a vocabulary that cuts the last tile."""
    x, w, labels = head(kernels, (5000,), width=512, vocabulary=20104, frozen=op == "frozen")
    teacher = head(kernels, (5000,), width=256, vocabulary=20104)[:2]
    beta = dict(forward=0.0, mixed=0.5, reverse=1.0).get(op)

    def through(api):
        def call(x, w):
            if beta is not None:
                theirs = [each.detach().to(x.dtype) for each in teacher]
                return api.linear_divergence(x, w, *theirs, beta=beta, mask=labels >= 0)
            if op in ("trained", "frozen"):
                return scores_of(api, "logprob", skip_ignored=True, temperature=0.7)(x, w, labels)[0]
            return api.linear_cross_entropy(x, w, labels, skip_ignored=op == "skipping")

        return call

    def step():
        result = through(moe_ops)(x, w)
        return result, *torch.autograd.grad(result.sum(), trained((x, w)))

    assert_matches(through(moe_ops), through(reference), (x, w), tolerance=TOLERANCE[BF16])
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = step(), step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
    kernels.assert_ran("logit_stats")


@pytest.mark.parametrize("op", ["loss", "low_memory", "trained", "frozen", "divergence"])
def test_skipped_tokens_are_never_multiplied(eager, op):
    """They hold NaN, which any product that read them would spread to the weight's gradient, or leave in `dx`."""
    x, w, labels = head(eager, (40,), frozen=op == "frozen")
    x = x.detach().masked_fill(labels.unsqueeze(1) < 0, torch.nan).requires_grad_()
    if op == "divergence":
        loss = moe_ops.linear_divergence(x, w, x, w.flip(0), mask=labels >= 0)
    elif op in ("trained", "frozen"):
        loss = moe_ops.token_logprobs(x, w, labels, skip_ignored=True).logprob.sum()
    else:
        loss = moe_ops.linear_cross_entropy(x, w, labels, skip_ignored=True, low_memory=op == "low_memory")
    gradients = torch.autograd.grad(loss, trained((x, w)))
    assert all(each.isfinite().all() and each.any() for each in (loss, *gradients))
    assert not gradients[0][labels < 0].any()
    eager.assert_ran("split_product")


@pytest.mark.parametrize("frozen", [False, True])
def test_no_chunk_goes_through_the_dispatcher(kernels, small_chunks, frozen):
    """With most tokens ignored, the host's work for the empty chunks is most of a step."""
    x, w, labels = head(kernels, (100,), ignored=0.9, frozen=frozen)
    with unchecked_values(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        moe_ops.token_logprobs(x, w, labels, skip_ignored=True).logprob.sum().backward()
    assert [event.name for event in profile.events() if event.name.startswith("moe::")] == ["moe::token_logprobs"]
    assert kernels.launched.count("split_product") == (3 if frozen else 2)


def test_a_stray_label_is_not_skipped(eager):
    x, w, labels = head(eager, (20,))
    labels[3] = 270
    with unchecked_values():
        assert moe_ops.linear_cross_entropy(x, w, labels, skip_ignored=True).isnan()
        assert moe_ops.token_logprobs(x, w, labels, skip_ignored=True).logprob.isnan().nonzero().tolist() == [[3]]
    eager.assert_ran("mark_tokens")


def test_labels_longer_than_one_block_are_sorted(eager):
    labels = head(eager, (4500,))[2]
    _, weights, share, order, inverse, count = torch.ops.moe._mark_tokens(labels, None, 270, -100, True, True, FP32)
    counted = (labels >= 0).nonzero().flatten()
    assert count.item() == len(counted) == weights.sum().item() and share.item() == pytest.approx(1 / len(counted))
    assert torch.equal(order[: len(counted)], counted) and order[inverse].tolist() == list(range(4500))
    eager.assert_ran("mark_tokens")


@pytest.mark.parametrize(("dtype", "skip"), [(BF16, False), (FP32, True), (FP64, False)], ids=str)
def test_every_score(eager, small_chunks, dtype, skip):
    arguments = head(eager, (2, 20), dtype)
    ids = torch.randint(-1, 270, (2, 20, 3), device=eager.device)
    bias = eager.maker(dtype).data(270)
    ids[..., 0], ids[0, :, 1] = reference.logits(*arguments[:2], bias).argmax(-1), -1
    names, tensors = "logprob lse entropy argmax id_logprobs mean_logit", dict(ids=ids, linear_bias=bias)
    functions = [scores_of(api, names, skip_ignored=skip, **RULE) for api in (moe_ops, reference)]
    assert_matches(*functions, arguments, tensors, tolerance=TOLERANCE[dtype])
    eager.assert_ran("merge_stats", "logit_grad")


@pytest.mark.parametrize("frozen", [False, True])
def test_scores_over_many_tiles(eager, frozen):
    arguments = head(eager, (40,), vocabulary=2000 if frozen else 25000, frozen=frozen)
    wide = [each.double() if each.is_floating_point() else each for each in arguments]
    names = "logprob lse entropy argmax mean_logit sum_sq_probs"
    for ours, theirs in zip(scores_of(moe_ops, names)(*arguments), scores_of(reference, names)(*wide), strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=1e-4, atol=1e-6)
    eager.assert_ran("merge_stats")


@pytest.mark.parametrize(
    ("names", "options"),
    [("logprob", {}), ("logprob", dict(RULE, skip_ignored=True)), ("logprob entropy", RULE)],
    ids=str,
)
def test_a_frozen_head_takes_two_products(eager, small_chunks, names, options):
    """Unless another statistic than the log-probability has a gradient."""
    functions = [scores_of(api, names, **options) for api in (moe_ops, reference)]
    assert_matches(*functions, head(eager, (70,), frozen=True), tolerance=TOLERANCE[BF16])
    eager.assert_ran("finish_exps")
    assert (eager.ran("logit_grad") or "_stats_grad" in eager.fell_back) == (names != "logprob")


EACH_SIDE = dict(RULE, teacher_softcap=5.0, teacher_logit_scale=0.8)


@pytest.mark.parametrize(
    ("beta", "shape", "dtype", "masked", "options"),
    [
        (0.0, (2, 12), BF16, False, {}),
        (0.0, (40,), FP32, True, EACH_SIDE),
        (1.0, (40,), BF16, True, dict(reduction="sum")),
        (1.0, (10,), FP64, False, EACH_SIDE),
        (0.5, (2, 5), FP16, False, {}),
        (0.2, (2, 10), FP32, True, dict(EACH_SIDE, reduction="none")),
        (0.9, (10,), FP64, False, {}),
        (0.5, (0,), BF16, True, {}),
    ],
    ids=str,
)
def test_divergence(eager, small_chunks, beta, shape, dtype, masked, options):
    (arguments, mask), make = sides(eager, shape, dtype), eager.maker(dtype)
    biases = dict(linear_bias=make.data(270), teacher_bias=make.data(270).detach())
    options = dict(options, beta=beta, mask=mask if masked else None, **biases)
    assert_matches(
        moe_ops.linear_divergence, reference.linear_divergence, arguments, options, tolerance=TOLERANCE[dtype]
    )
    if shape == (0,):
        return eager.allow_no_kernel()
    eager.assert_ran("divergence")


def test_each_tokens_divergence_with_a_frozen_head_is_computed_once(eager):
    arguments, mask = sides(eager, (20,), frozen=True)
    options = dict(beta=0.5, mask=mask, reduction="none")
    assert_matches(
        moe_ops.linear_divergence, reference.linear_divergence, arguments, options, tolerance=TOLERANCE[BF16]
    )
    assert eager.launched.count("divergence") == (eager.name == "triton")


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_divergence_over_classes_that_both_sides_remove(eager, beta):
    (x, w, teacher_x, teacher_w), _ = sides(eager, (6,), FP32)
    bias = torch.zeros(270, device=eager.device)
    bias[100:] = -torch.inf

    def masked(x, w):
        return moe_ops.linear_divergence(x, w, teacher_x, teacher_w, beta=beta, linear_bias=bias, teacher_bias=bias)

    def removed(x, w):
        return reference.linear_divergence(x, w[:100], teacher_x.double(), teacher_w[:100].double(), beta=beta)

    assert_matches(masked, removed, (x, w), tolerance=TOLERANCE[FP32])
    eager.assert_ran("divergence")


def test_the_teacher_gets_no_gradient(plain):
    (x, w, teacher_x, teacher_w), _ = sides(plain, (6,))
    moe_ops.linear_divergence(x, w, teacher_x.requires_grad_(), teacher_w.requires_grad_()).backward()
    assert x.grad.any() and teacher_x.grad is None and teacher_w.grad is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(beta=1.5), r"beta must be in \[0, 1\], got 1.5"),
        (dict(temperature=0.0), "temperature must be positive and finite, got 0.0"),
        (dict(teacher_softcap=-1.0), "teacher_softcap must be positive"),
        (dict(teacher_weight=torch.zeros(9, 24)), r"teacher_weight must have shape \[V, H\] = \[270, 24\]"),
        (dict(teacher_input=torch.zeros(5, 24)), "teacher_input must have the shape of input but for its width"),
        (dict(mask=torch.ones(5, dtype=torch.bool)), "mask must have the shape of input without its last dimension"),
        (dict(mask=torch.ones(6)), "mask must have one of the dtypes bool"),
        (dict(beta=torch.tensor(0.5)), "beta must be a Python number"),
    ],
)
def test_bad_arguments_of_the_divergence(plain, change, words):
    names = ("input", "linear_weight", "teacher_input", "teacher_weight")
    with pytest.raises((ValueError, TypeError), match=f"moe_ops.linear_divergence: {words}"):
        moe_ops.linear_divergence(**dict(zip(names, sides(plain, (6,))[0], strict=True)) | change)


def test_a_stray_id_raises_on_the_cpu_and_is_nan_on_a_gpu(plain):
    arguments, ids = head(plain, (2,)), torch.tensor([[0, -2], [1, -1]])
    with pytest.raises(ValueError, match=r"ids must hold classes in \[0, 270\) or -1, got -2"):
        moe_ops.token_scores(*arguments, ids=ids)
    with unchecked_values():
        assert moe_ops.token_scores(*arguments, ids=ids).id_logprobs.isnan().tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize("op", ["skipping", "frozen", "scores", "divergence"])
def test_opcheck(plain, op):
    arguments, mask = sides(plain, (2, 20), FP32)
    name, args, kwargs = {
        "skipping": ("linear_cross_entropy", head(plain, (40,), FP32), dict(skip_ignored=True)),
        "frozen": ("token_logprobs", head(plain, (40,), FP32, frozen=True), dict(skip_ignored=True, temperature=0.7)),
        "scores": ("token_scores", head(plain, (4,), FP32), dict(ids=torch.randint(270, (4, 2)), mean_logit=True)),
        "divergence": ("linear_divergence", arguments, dict(beta=0.5, mask=mask)),
    }[op]
    assert set(torch.library.opcheck(getattr(torch.ops.moe, name).default, args, kwargs).values()) == {"SUCCESS"}


def scheduled(api, x, w, labels, value, softcap):
    rule = dict(softcap=softcap, logit_scale=value)
    loss = api.linear_cross_entropy(x, w, labels, z_loss=value, skip_ignored=True, **rule)
    distance = api.linear_divergence(x, w, x.flip(0).detach(), w.detach(), beta=value, temperature=value, **rule)
    if api is reference:
        return loss, distance, reference.token_scores(x, w, labels, temperature=value, **rule)["logprob"]
    return loss, distance, moe_ops.token_logprobs(x, w, labels, temperature=value, **rule).logprob


def test_the_argmax_may_be_masked_in_place_before_backward(way):
    def entropy(x, w, target):
        stats = way(moe_ops.token_logprobs)(x, w, target)
        stats.argmax.masked_fill_(target < 0, -100)
        return [stats.entropy]

    assert_matches(entropy, scores_of(reference, "entropy"), head(way, (10,)), tolerance=TOLERANCE[BF16])


def check_schedule(function, arguments, value):
    assert_matches(
        lambda *given: function(moe_ops, *given, value, 100 * value),
        lambda *given: scheduled(reference, *given, value, 100 * value),
        arguments,
        tolerance=TOLERANCE[BF16],
    )


@pytest.fixture
def plans(monkeypatch):
    """Collects the plans that eager code makes. Only making one can compile a kernel."""
    from moe_ops._runtime.plan import Planner

    made, finish = [], Planner.finish
    monkeypatch.setattr(Planner, "finish", lambda *given, **named: made.append(1) or finish(*given, **named))
    return made


def test_a_new_float_option_needs_no_new_kernel(kernels, plans):
    arguments = head(kernels, (10,))
    check_schedule(scheduled, arguments, 0.3)
    plans.clear()
    check_schedule(scheduled, arguments, 0.9)
    assert not plans
    kernels.assert_ran("finish_exps", "divergence", "logit_grad")


def test_a_new_float_option_needs_no_new_graph(kernels):
    """Dynamo makes a float symbolic when it sees a second value."""
    counter, arguments = CompileCounterWithBackend("inductor"), head(kernels, (10,), vocabulary=40)
    function, counts = torch.compile(scheduled, backend=counter, fullgraph=True), []
    for value in (0.3, 0.4, 0.6, 0.9):
        check_schedule(function, arguments, value)
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]
    assert "logit_stats" in kernels.templates()


class Dispatches(TorchDispatchMode):
    """Counts the ops outside of inner ops."""

    def __init__(self):
        super().__init__()
        self.seen = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.seen[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def test_a_small_step_takes_few_launches_and_no_plan_for_a_new_length(kernels, plans):
    def step(tokens):
        x, w, labels = head(kernels, (tokens,), width=64, vocabulary=40)
        upstream, launched = torch.ones((), device=kernels.device), []
        with unchecked_values(), watching_launches(lambda launch: launched.append(launch.name)), Dispatches() as ops:
            torch.autograd.grad(moe_ops.linear_cross_entropy(x, w, labels), (x, w), upstream)
        return launched, ops.seen

    launched, dispatched = step(100)
    assert launched == ["mark_tokens", "logit_stats", "finish_exps", "scale_rows", "scale_rows", "scale_rows"]
    assert dispatched == {"_mark_tokens": 1, "_reduced_loss": 1, "_reduced_loss_backward": 1}
    plans.clear()
    assert step(113) == (launched, dispatched) and not plans
