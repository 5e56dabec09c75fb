"""A program that runs in eager runs when compiled, with the same values and as few graphs as without the passes."""

import itertools
import os

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near
from ..support.graphs import Partitioned, Rewritten, handwritten, layer_inputs
from ..support.paths import generated_code, op_calls_in, templates_in
from ..support.programs import PATTERNS, Program

# How many times as many programs to try.
ROUNDS = int(os.environ.get("MOE_OPS_PROGRAM_ROUNDS", "1"))
# Programs are drawn until this many have been rewritten.
REWRITTEN = {"layer": 3, "stock_layer": 2, "stock_loss": 3}
TOKENS = (5, 7, 11)


def legal_programs(pattern):
    for seed in itertools.count():
        program = Program.draw(pattern, seed)
        try:
            yield program, [program.outcome(program.function(), tokens) for tokens in TOKENS]
        except RuntimeError as error:
            assert "inplace" in str(error) or "in-place" in str(error)


def compiled_outcomes(program, *, passes):
    torch.compiler.reset()
    dynamic = True if program.dynamic == "all" else None
    function = Partitioned(program.function(), stock=PATTERNS[program.pattern].stock, passes=passes, dynamic=dynamic)
    return function, [program.outcome(function, tokens) for tokens in TOKENS]


def pytorch_refuses(program):
    """Its partitioner may save an input that eager code does not, with or without our passes."""
    try:
        compiled_outcomes(program, passes=False)
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize("pattern", PATTERNS)
def test_random_programs(plain, pattern):
    wanted, rewritten = ROUNDS * REWRITTEN.get(pattern, 1), 0
    for program, expected in itertools.islice(legal_programs(pattern), 8 * wanted):
        try:
            function, outcomes = compiled_outcomes(program, passes=True)
        except RuntimeError:
            assert pytorch_refuses(program), program
            continue
        for ours, theirs in zip(itertools.chain(*outcomes), itertools.chain(*expected), strict=True):
            assert ours.dtype == theirs.dtype, program
            assert_near(ours, theirs, PATTERNS[pattern].tolerance, program)
        if function.graphs > (2 if program.dynamic == "automatic" else 1):
            assert function.graphs <= compiled_outcomes(program, passes=False)[0].graphs, program
        rewritten += any(pattern != "stock_layer" or "layer" in rewrite for rewrite in function.rewrites)
        if rewritten == wanted:
            break
    assert rewritten == wanted


def test_a_residual_added_in_place(kernels):
    def block(layer, x, *weights):
        x = 2 * x
        x += layer(x, *weights)
        return x

    ours = torch.compile(lambda *inputs: block(handwritten, *inputs), fullgraph=True)
    exact = lambda x, *weights: 2 * x + reference.experts(2 * x, *weights)  # noqa: E731
    with generated_code() as codes:
        assert_matches(ours, exact, layer_inputs(kernels.device), tolerance=1.5e-2)
    assert "up_projection" in templates_in(codes[0])
    assert "torch.ops.moe_compiled.snapshot.default(" not in codes[0]


def test_the_caller_writes_to_the_tokens_before_backward(kernels):
    layer = torch.compile(handwritten, fullgraph=True)

    def ours(x, *weights):
        out = layer(x, *weights) + x
        with torch.no_grad():
            x.mul_(2)
        return out

    with generated_code() as codes:
        assert_matches(ours, lambda x, *w: x + reference.experts(x, *w), layer_inputs(kernels.device), tolerance=1.5e-2)
    assert "up_projection" in templates_in(codes[0])
    assert not op_calls_in(codes[0])


def test_tokens_that_nobody_can_change_are_not_copied(plain):
    function = Rewritten(lambda x, *weights: x + handwritten(2 * x, *weights))
    function(*layer_inputs("cpu"))
    assert "_routed_experts" in function.after
    assert "snapshot" not in function.after


def test_a_write_elsewhere_does_not_stop_a_rewrite(plain):
    def function(x, w, target):
        logits, target = x @ w.T, target.clone()
        target[0] = -100
        return F.cross_entropy(logits, target)

    make, ours = Maker(torch.float32, "cpu"), Rewritten(function, stock=True)
    assert_matches(ours, function, (make.data(6, 8), make.data(9, 8), make.labels((6,), 9)), tolerance=1e-5)
    assert len(ours.rewrites) == 1


def test_a_tensor_that_is_transposed_in_place_later(plain):
    def function(x, w, target):
        w = 2 * w
        loss = F.cross_entropy(x @ w, target)
        return loss + w.t_()[0].sum()

    make, ours = Maker(torch.float32, "cpu"), Rewritten(function, stock=True)
    inputs = make.data(6, 8).detach(), make.data(8, 9), make.labels((6,), 9)
    assert_matches(ours, function, inputs, tolerance=1e-5)
    assert ours.after == ours.before


def contrastive(q, keys):
    return F.cross_entropy(q @ keys.T, torch.arange(len(q)))


@pytest.mark.parametrize(
    ("function", "extra_keys", "dynamic", "graphs", "rewrites"),
    [
        (contrastive, 0, True, 1, 0),
        (contrastive, 0, None, 2, 1),
        (contrastive, 10, None, 2, 1),
        (lambda q, keys: contrastive(q, keys.tanh()), 10, True, 1, 0),
        (contrastive, 10, "marked", 1, 0),
        # Nothing tells these keys from a head's weight until their number changes.
        (contrastive, 10, True, 2, 1),
    ],
    ids=["tied", "tied, automatic", "automatic", "computed", "marked", "like a weight"],
)
def test_a_number_of_classes_that_varies(plain, function, extra_keys, dynamic, graphs, rewrites):
    make, ours = Maker(torch.float32, "cpu"), Partitioned(function, stock=True, dynamic=dynamic and True)
    for batch in (5, 6, 7, 8):
        q, keys = make.data(batch, 32), make.data(batch + extra_keys, 32, scale=0.2)
        if dynamic == "marked":
            torch._dynamo.mark_dynamic(keys, 0)
        assert_matches(ours, function, (q, keys), tolerance=1e-5)
    assert len(ours.rewrites) == rewrites
    assert "varies between calls" in ours.declined[0]
    assert ours.graphs == graphs


def test_a_number_of_groups_that_varies(plain):
    make, ours = Maker(torch.bfloat16, "cpu"), Partitioned(lambda x, w, ends: F.grouped_mm(x, w, offs=ends), stock=True)
    for groups in (2, 3, 4, 5):
        inputs = make.data(24, 16), make.data(groups, 16, 8), make.ints([8] * (groups - 1) + [24])
        assert_matches(ours, reference.grouped_mm, inputs, tolerance=1e-2)
    assert (len(ours.rewrites), ours.graphs) == (1, 2)
