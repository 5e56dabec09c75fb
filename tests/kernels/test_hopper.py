"""The warp-specialised 16-bit kernels, which only Hopper runs. A pretended card of few SMs gives each many tiles."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import moe_ops
from moe_ops.__main__ import main
from moe_ops._values.activations import ACTIVATIONS, CLAMPED

from ..ops.layer import test_layer_forms, test_lora
from ..support import reference
from ..support.compare import TOLERANCE, assert_matches, assert_near, trained
from ..support.kernel_names import WARP_SPECIALIZED
from ..support.launches import needs_gluon, pretending_card
from ..support.paths import generated_code, op_calls_in, templates_in

pytestmark = [pytest.mark.gpu, needs_gluon()]
LAYER = ("hopper_up_projection", "hopper_down_backward", "hopper_wgrad")
BF16 = TOLERANCE[torch.bfloat16]


@pytest.fixture
def hopper(kernels):
    with pretending_card("cuda", sms=5):
        yield kernels


def layer_arguments(make, activation="swiglu", *, tokens=700, width=504, inner=488, weights=None, transposed=False):
    """No size fills its last tile. `make.ids` drops some slots, and leaves one expert empty."""
    shapes = (5, inner * ACTIVATIONS[activation].inputs, width), (5, width, inner)
    w_up, w_down = (make.data(*shape, scale=shape[2] ** -0.5, dtype=weights, transposed=transposed) for shape in shapes)
    return make.data(tokens, width), make.ids(tokens, 3, 5), make.probs(tokens, 3), w_up, w_down


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(hopper, activation):
    arguments = layer_arguments(hopper.maker(), activation)
    assert_matches(moe_ops.experts, reference.experts, arguments, dict(activation=activation), tolerance=BF16)
    hopper.assert_ran(*LAYER)
    assert "permute" not in hopper.launched


@pytest.mark.parametrize(
    ("dtype", "activation", "options"),
    [
        (torch.float16, "swiglu", {}),
        (torch.bfloat16, "swiglu", dict(weights=torch.float32)),
        (torch.bfloat16, "swiglu_oss", dict(transposed=True)),
        (torch.float16, "relu2", dict(transposed=True, weights=torch.float32)),
    ],
    ids=str,
)
def test_biases_dtypes_and_layouts(hopper, dtype, activation, options):
    make = hopper.maker(dtype)
    arguments = layer_arguments(make, activation, **options)
    biases = dict(up_bias=make.data(*arguments[3].shape[:2]), down_bias=make.data(*arguments[4].shape[:2]))
    keywords = dict(activation=activation, **biases)
    assert_matches(moe_ops.experts, reference.experts, arguments, keywords, tolerance=TOLERANCE[dtype])
    hopper.assert_ran(
        "hopper_up_projection", "hopper_wgrad", LAYER[1] if dtype == torch.bfloat16 else "activation_gradient"
    )


@pytest.mark.parametrize("activation", CLAMPED)
def test_limits_that_bite(hopper, activation):
    """bf16 holds these pre-activations exactly, so no rounding takes one across a limit."""
    x, ids, probs, w_up, w_down = layer_arguments(hopper.maker(), activation)
    arguments = x.detach().sign().requires_grad_(), ids, probs, (w_up.detach().sign() / 16).requires_grad_(), w_down
    stored = torch.tensor([0.8, 1.2], device="cuda")
    for function, alpha, limit in (
        (functools.partial(moe_ops.experts, alpha=1.3, limit=0.7), 1.3, 0.7),
        (functools.partial(moe_ops.experts, alpha=0.4, limit=1.9), 0.4, 1.9),
        (functools.partial(torch.ops.moe.experts, clamp=stored), 0.8, 1.2),
    ):
        definition = functools.partial(reference.experts, alpha=alpha, limit=limit)
        assert_matches(function, definition, arguments, dict(activation=activation), tolerance=BF16)
    hopper.assert_ran(*LAYER)


def test_compiled_code_gives_them_changing_limits(hopper):
    x, ids, probs, w_up, w_down = layer_arguments(hopper.maker())
    arguments = x.detach().sign().requires_grad_(), ids, probs, (w_up.detach().sign() / 16).requires_grad_(), w_down
    compiled = torch.compile(moe_ops.experts, fullgraph=True)
    for alpha, limit in ((1.3, 0.7), (0.4, 1.9), (0.8, 1.2)):
        options = dict(activation="swiglu_oss_halves", alpha=alpha, limit=limit)
        assert_matches(compiled, reference.experts, arguments, options, tolerance=BF16)
    hopper.assert_ran(*LAYER)


@pytest.mark.parametrize(
    ("form", "compiles"), [*((form, False) for form in test_layer_forms.FORMS), ("sorted and split", True)]
)
def test_a_separate_gate_and_sorted_rows(hopper, form, compiles):
    call = test_layer_forms.call(hopper.maker(), form, tokens=900, width=504, inner=496, weights=torch.float32)
    test_layer_forms.check(*call, wrap=functools.partial(torch.compile, fullgraph=True, disable=not compiles))
    hopper.assert_ran(*LAYER)
    assert hopper.launched.count("hopper_product") == 2


@pytest.mark.parametrize("wanted", [(), (0,), (2,), (3,), (4,)], ids=str)
def test_some_gradients(hopper, wanted):
    arguments = layer_arguments(hopper.maker())
    arguments = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(arguments)]
    assert_matches(moe_ops.experts, reference.experts, arguments, tolerance=BF16)
    hopper.assert_ran("hopper_up_projection", *(["hopper_down_backward"] if wanted else []))


def test_padded_groups_and_probabilities_first(hopper):
    x, ids, probs, w_up, w_down = layer_arguments(hopper.maker())

    def layer(x, ids, probs, w_up, w_down):
        maps = moe_ops.route(ids, 5, align=48)[:3]
        return torch.ops.moe._routed_experts(x, *maps, probs, w_up, w_down, None, None, "swiglu", 0, 0, True, None)

    assert_matches(layer, reference.experts, (x, ids, probs, w_up, w_down), tolerance=BF16)
    hopper.assert_ran(*LAYER)


@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_mm(hopper, transposed, out_dtype):
    """Empty groups, one row, a tile's first half alone, and rows past the end."""
    make = hopper.maker()
    x, w = make.data(900, 456), make.data(7, 456, 504, scale=0.05, transposed=transposed)
    arguments = x, w, make.ints([0, 1, 65, 65, 200, 801, 887]), make.data(7, 504)
    assert_matches(moe_ops.grouped_mm, reference.grouped_mm, arguments, dict(out_dtype=out_dtype), tolerance=BF16)
    hopper.assert_ran("hopper_product", "hopper_wgrad")


@pytest.mark.parametrize(
    ("ranks", "options"), [((16, 5), {}), ((200, 0), dict(transposed=True, activation="swiglu_oss"))], ids=str
)
def test_adapters(hopper, ranks, options):
    arguments, options = test_lora.layer(hopper.maker(), 700, ranks, sizes=(504, 488), bias=True, **options)
    test_lora.check_layer(moe_ops.experts, arguments, options)
    hopper.assert_ran(*LAYER)
    assert hopper.launched.count("hopper_product") == 2


def gradients(function, arguments, upstream):
    y = function(*arguments)
    return y.detach(), *torch.autograd.grad(y, trained(arguments), upstream)


def test_a_nan_stays_with_its_token_and_its_expert(hopper):
    x, ids, probs, w_up, w_down = layer_arguments(hopper.maker())
    ids[0] = 2
    x.detach()[0] = math.nan
    y, dx, _, d_up, d_down = gradients(moe_ops.experts, (x, ids, probs, w_up, w_down), torch.randn_like(x))
    assert [each.flatten(1).isnan().any(1).nonzero().tolist() for each in (y, dx, d_up, d_down)] == [
        [[0]],
        [[0]],
        [[2]],
        [[2]],
    ]
    hopper.assert_ran(*LAYER)


def test_no_slot_is_routed(hopper):
    x, ids, probs, w_up, w_down = layer_arguments(hopper.maker())
    assert not any(each.any() for each in gradients(moe_ops.experts, (x, ids * 0 - 1, probs, w_up, w_down), x.detach()))
    hopper.assert_ran(*LAYER)


def test_a_thousand_repeats_with_changing_routing(kernels):
    """On the whole card. The routings run from even to one expert taking nearly all."""
    make = kernels.maker()
    x, w_up, w_down = make.data(4096, 1024), make.data(16, 1024, 1024, scale=0.03), make.data(16, 1024, 512, scale=0.04)
    probs, upstream = make.probs(4096, 4), torch.randn_like(x)
    routings = [(torch.rand(4096, 4, device="cuda") ** power * 17).long() for power in (1, 1, 2, 4, 16)]
    steps = [functools.partial(gradients, moe_ops.experts, (x, ids, probs, w_up, w_down), upstream) for ids in routings]
    firsts = [step() for step in steps]
    assert_near(
        firsts[3][0], reference.experts(*(each.double() for each in (x, routings[3], probs, w_up, w_down))), BF16
    )
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for turn in torch.randint(len(steps), (1000,)).tolist():
        for again, first in zip(steps[turn](), firsts[turn], strict=True):
            differences += (again != first).sum()
    assert differences == 0
    kernels.assert_ran(*LAYER)


def test_compiled_code_calls_them_between_templates_at_any_token_count(hopper):
    make, compiled = hopper.maker(), torch.compile(moe_ops.experts, fullgraph=True, dynamic=True)
    with generated_code() as codes, torch._inductor.config.patch(force_disable_caches=True):
        for tokens in (700, 37):
            hopper.launched.clear()
            assert_matches(compiled, reference.experts, layer_arguments(make, tokens=tokens), tolerance=BF16)
            assert set(LAYER) <= set(hopper.launched)
    assert [set(op_calls_in(code)) for code in codes] == [{"_launch"}] * 2
    assert all({"schedule", "unpermute"} <= set(templates_in(code)) for code in codes)


def test_the_self_check_covers_them(kernels, capsys):
    assert main([]) == 0
    assert capsys.readouterr().out.count(" Gluon   ok ") == 5
    kernels.assert_ran(*WARP_SPECIALIZED)


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements(kernels):
    """In the tokens, the rows and the pre-activation. The same 256 tokens come again and again."""
    make, repeats = kernels.maker(), 4100
    x, ids, probs = make.data(256, 2048), torch.randint(2, (256, 1), device="cuda"), make.probs(256, 1)
    w_up, w_down, upstream = (
        make.data(2, 2048, 2048, scale=0.02),
        make.data(2, 2048, 1024, scale=0.03),
        torch.randn_like(x),
    )
    wide = [each.detach().double().requires_grad_(each.requires_grad) for each in (x, ids, probs, w_up, w_down)]
    y, dx, d_probs, d_up, d_down = gradients(reference.experts, wide, upstream.double())
    many = [each.detach().repeat(repeats, 1).requires_grad_(each.requires_grad) for each in (x, ids, probs)]
    ours = gradients(moe_ops.experts, (*many, w_up, w_down), upstream.repeat(repeats, 1))
    for actual, expected in zip(ours, (y, dx, d_probs, d_up * repeats, d_down * repeats), strict=True):
        assert_near(actual[-len(expected) :], expected, BF16)
    kernels.assert_ran(*LAYER)


@pytest.mark.parametrize("in_clusters", [True, False])
def test_pairs_are_right_in_clusters_and_without(hopper, in_clusters, monkeypatch):
    """This width pairs the CTAs of every product. Without the edit of its PTX, a kernel runs without clusters."""
    from moe_ops._runtime import launch, ptx

    rewritten = []

    def assemble(compiled, whole_lines):
        if in_clusters:
            ptx.reassemble(compiled, whole_lines)
        if "hopper" in compiled.name:
            rewritten.append(compiled.kernel != compiled.asm["cubin"])

    monkeypatch.setattr(launch, "reassemble", assemble)
    arguments = layer_arguments(hopper.maker(), width=2296 if in_clusters else 2288)
    assert_matches(moe_ops.experts, reference.experts, arguments, tolerance=BF16)
    hopper.assert_ran(*LAYER)
    assert set(rewritten) == {in_clusters}


def test_an_added_weight_gradient(hopper):
    """A cluster's CTAs take the first tiles together, and part for the rest."""
    make = hopper.maker()
    left, right, offsets = make.data(3000, 504), make.data(3000, 488), make.ints([0, 700, 700, 701, 1500, 2990])
    out = torch.randn(6, 504, 488, device="cuda")
    ends = [0, *offsets.tolist()]
    added = [left[a:b].double().T @ right[a:b].double() for a, b in itertools.pairwise(ends)]
    expected = out.double() + torch.stack(added).detach()
    moe_ops.grouped_mm_wgrad_(out, left.detach(), right.detach(), offsets)
    assert_near(out, expected, 1e-5)
    hopper.assert_ran("hopper_wgrad")


@pytest.mark.parametrize("counted", [0, 1, 130, 2700, 4500])
def test_a_loss_that_skips_ignored_tokens(hopper, counted):
    """The rows of its three chunks are counted on the device. The weight's gradient has an odd number of tiles."""
    make = hopper.maker()
    x, w = make.data(4500, 248), make.data(4200, 248, scale=0.1)
    target = torch.randint(4200, (4500,), device="cuda")
    target[torch.randperm(4500)[counted:]] = -100
    assert_matches(
        functools.partial(moe_ops.linear_cross_entropy, reduction="sum", skip_ignored=True),
        lambda x, w, target: F.cross_entropy(x @ w.T, target, reduction="sum"),
        (x, w, target),
        tolerance=BF16,
    )
    hopper.assert_ran("hopper_logit_stats", "hopper_split_product", "hopper_wgrad")
    assert "wgrad" not in hopper.launched
