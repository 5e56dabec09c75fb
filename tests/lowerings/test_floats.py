"""Float options under `torch.compile`, which makes a variable of a float once it has seen two values.

A graph is right only for the values that pass its guards, and the caches must not serve it for any other. They store a
graph once its backward has run, so every call here has one.
"""

import re
from math import inf, nan

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.utils._pytree import tree_leaves

import moe_ops
from moe_ops import LoRA, nn, parallel
from moe_ops._runtime.compiler import install_lowerings
from moe_ops.integrations.liger import LigerFusedLinearCrossEntropyLoss

from ..support.gloo import group_of_one

T, k, E, H, V = 20, 2, 3, 8, 7
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    W, TEACHER = torch.randn(V, H), (torch.randn(T, H), torch.randn(V, H))
    LABELS, IDS, PROBS = torch.randint(V, (T,)), torch.randint(E, (T, k)), torch.rand(T, k)
    W_UP, W_DOWN, A, B = (torch.randn(E, *shape) / 2 for shape in ((2 * H, H), (H, H), (2, H), (H, 2)))
OFFSETS, INT8 = torch.tensor([4, 4, 18]), moe_ops.quantize_weight(W_DOWN, "int8")
OSS = dict(activation="swiglu_oss")


def function(call, *given, **fixed):
    return lambda name: (None, lambda x, value: call(x, *given, **fixed, **{name: value}))


def adapted(call, *given, **fixed):
    return lambda name: (None, lambda x, value: call(x, *given, **fixed, **{name: LoRA(A, B, value)}))


def module(make, call=lambda module, x: module(x)):
    def case(name):
        made = make()
        owner, _, name = name.rpartition(".")
        return lambda value: setattr(made.get_submodule(owner), name, value), lambda x, value: call(made, x)

    return case


def shared(call):
    """An op fixes the float, which the rest of the graph takes as a variable."""
    return lambda name: (None, lambda x, value: call(x, value) * value)


LOSS, RULE = "label_smoothing softcap logit_scale z_loss", "softcap logit_scale temperature"
LAYER = IDS, PROBS, W_UP, W_DOWN
# What makes a case from an option's name, and those names.
CALLS = {
    "loss": (function(moe_ops.linear_cross_entropy, W, LABELS), LOSS),
    "logprobs": (function(moe_ops.token_logprobs, W, LABELS), RULE),
    "scores": (function(moe_ops.token_scores, W, LABELS, ids=IDS), RULE),
    "divergence": (
        function(moe_ops.linear_divergence, W, *TEACHER),
        f"beta {RULE} teacher_softcap teacher_logit_scale",
    ),
    "divergence_op": (function(torch.ops.moe.linear_divergence, W, *TEACHER), "beta"),
    "loss_op": (shared(lambda x, value: torch.ops.moe.linear_cross_entropy(x, W, LABELS, z_loss=value)), "z_loss"),
    "top_k": (function(moe_ops.top_k, k), "scale"),
    "experts": (function(moe_ops.experts, *LAYER, **OSS), "alpha limit"),
    "mlp": (function(moe_ops.grouped_mlp, W_UP, INT8, OFFSETS, **OSS), "alpha limit"),
    "adapted": (adapted(moe_ops.experts, *LAYER), "down_lora"),
    "product": (shared(lambda x, value: moe_ops.grouped_mm(x, INT8.mT, OFFSETS, lora=LoRA(A, B, value))), "lora"),
    "parallel_loss": (function(parallel.linear_cross_entropy, W, LABELS, vocab_start=0, vocab_size=V), LOSS),
    "parallel_experts": (function(parallel.experts, *LAYER, num_experts=E, rows_per_pair=T * k, **OSS), "alpha limit"),
    "router": (module(lambda: nn.Router(H, E, k)), "scale balance_loss z_loss"),
    "moe": (module(lambda: nn.MoE(H, H, E, k, **OSS)), "capacity_factor experts.alpha experts.limit"),
    "head": (module(lambda: nn.LinearCrossEntropyLoss(H, V), lambda head, x: head(x, LABELS)), LOSS),
    "liger": (
        module(lambda: LigerFusedLinearCrossEntropyLoss(W[:, 0].abs()), lambda loss, x: loss(W, x, LABELS)),
        "lse_square_scale label_smoothing softcap",
    ),
}
# These only pass their options on to one of the others.
WRAPPERS = "scores", "mlp", "parallel_loss", "parallel_experts", "head", "liger"
CASES = [
    pytest.param(call, option, marks=[pytest.mark.one_version] * (call in WRAPPERS))
    for call, (_, options) in CALLS.items()
    for option in options.split()
]
# Each starts on empty caches, so that the first graph with a variable is an ordinary value's, or a special one's.
SEQUENCES = [0.3, 0.5, 1.0, 0.0, inf, nan, -0.5, 1.5, 0.7], [inf, 0.0, 1.0, 0.5, 1.0, 0.0]


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with group_of_one(tmp_path_factory.mktemp("group") / "store"):
        yield


def step(call, x, value):
    outputs = [each for each in tree_leaves(call(x, value)) if each is not None]
    return *outputs, *torch.autograd.grad(sum(each.sin().sum() for each in outputs), x)


def check_sequence(call, values, assign=None):
    torch.compiler.reset()
    counters.clear()
    # The caches are Inductor's. Without fusion it builds no C++, which would take most of the time.
    compiled = torch.compile(call, fullgraph=True, options={"fallback_by_default": True})
    x = torch.randn(T, H, requires_grad=True)
    with fresh_cache(), torch._dynamo.config.patch(recompile_limit=32):
        for value in values:
            try:
                if assign:
                    assign(value)
            except ValueError:
                continue
            try:
                expected = step(call, x, value)
            except ValueError as refusal:
                with pytest.raises(Exception, match=re.escape(str(refusal).split(" must")[0])):
                    compiled(x, value)
            else:
                found = step(compiled, x, value)
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"at {value}")
    assert counters["aot_autograd"]["autograd_cache_saved"]


@pytest.mark.parametrize(("name", "option"), CASES)
def test_every_value_gives_what_eager_does(plain, request, name, option):
    if name.startswith("parallel"):
        request.getfixturevalue("group")
    assign, call = CALLS[name][0](option)
    for values in SEQUENCES:
        check_sequence(call, values, assign)


def test_without_our_cache_keys_each_value_has_its_graph(plain, monkeypatch):
    assert install_lowerings()
    monkeypatch.setattr("moe_ops._lowerings.cache._float_guards", lambda details: "")
    monkeypatch.setattr("moe_ops._ops.common.library.keys_float_guards", lambda: False)
    check_sequence(CALLS["divergence"][0]("beta")[1], [0.3, 0.5, 1.0, 0.0])
