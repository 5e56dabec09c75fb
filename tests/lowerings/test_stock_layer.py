"""`backend="moe"` on whole expert layers in stock PyTorch, and on code that nearly is one."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

from benchmarks.layer import stock_layer
from examples.speed_up_stock_code import Model

from ..support import reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near, trained
from ..support.graphs import Partitioned, Rewritten, layer_inputs, swiglu
from ..support.paths import generated_code, templates_in

E, k = 4, 2
FUSED = "stock expert layer (swiglu) -> one fused op"
TOLERANCE = 1.5e-2


def inputs_of(device="cpu", *, tokens=13, lowest=0, highest=E - 1):
    x, _, probs, w_up, w_down = layer_inputs(device, tokens=tokens)
    return x, torch.randint(lowest, highest + 1, (tokens, k), device=device), probs, w_up, w_down


def test_the_baseline_runs_our_kernels(kernels):
    with generated_code() as codes:
        layer = torch.compile(stock_layer, backend="moe", fullgraph=True)
        assert_matches(layer, reference.experts, inputs_of(kernels.device), tolerance=TOLERANCE)
    assert "up_projection" in templates_in(codes[0])
    assert "aten.sort" not in codes[0]


def test_searched_offsets_give_negative_ids_to_the_first_expert(plain):
    """Ids that are too large fall past the last offset, where the stock product is undefined."""
    layer, inputs = Rewritten(stock_layer, stock=True), inputs_of(lowest=-2, highest=E)
    exact = lambda x, ids, *others: reference.experts(x, ids.clamp(min=0), *others)  # noqa: E731
    (out,), _ = assert_matches(layer, exact, inputs, tolerance=TOLERANCE)
    defined = (inputs[1] < E).all(1)
    assert_near(out[defined], stock_layer(*inputs)[defined], TOLERANCE)
    assert layer.rewrites == [FUSED]


@pytest.mark.parametrize("dynamic", [True, "marked"])
def test_one_graph_serves_every_token_count(plain, dynamic):
    layer = Partitioned(stock_layer, stock=True, dynamic=dynamic is True or None)
    for tokens in (13, 7, 30):
        inputs = inputs_of(tokens=tokens)
        for tensor in inputs[:3] if dynamic == "marked" else ():
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_matches(layer, reference.experts, inputs, tolerance=TOLERANCE)
    assert (layer.graphs, layer.declined, layer.rewrites) == (1, [], [FUSED])


def test_the_example_is_fused_whole(plain):
    model = Model(k=2, E=4, H=16, I=16, V=50).bfloat16()
    x, target = torch.randn(32, 16, dtype=torch.bfloat16), torch.randint(50, (32,))
    ours = Rewritten(model, stock=True)
    assert_near(ours(x, target), model(x, target), 1e-2)
    assert ours.rewrites[0] == FUSED
    assert "clamp" not in ours.after, "ids that come from topk are not negative"


def written(x, ids, probs, w_up, w_down, bias, *, change):
    """The layer, with one step spelled otherwise or changed."""
    # It lends its description to a step, and is no step itself.
    template = x.float() + 1
    template.mul_(2)
    flat = ids.flatten()
    experts, order = flat.sort(descending=change == "descending")
    if change == "argsort":
        experts, order = flat[order := flat.argsort()], order
    counts = torch.histc(experts.float(), E, 0, E + 2 if change == "other bins" else E - 1)
    tallies = {
        "one_hot": lambda: F.one_hot(flat, E).sum(0),
        "one_hot of the matrix": lambda: F.one_hot(ids, num_classes=E).float().sum(dim=(0, 1)),
        "one_hot of other ids": lambda: F.one_hot(E - 1 - flat, E).sum(0),
        "bincount": lambda: torch.bincount(flat, minlength=E),
        "bins up to E": lambda: torch.histc(flat.float(), E, 0, E),
    }
    counts = tallies[change]() if change in tallies else counts
    if change == "counts overwritten":
        counts[:2] = counts[:2].flip(0)
    offsets = counts.cumsum(0).int()
    if change == "other bins":
        offsets = offsets.clamp(max=len(flat))
    elif change in ("searched", "searched from the left"):
        side, keys = "right" if change == "searched" else "left", torch.arange(E)
        offsets = torch.searchsorted(experts, keys + (side == "left") if side == "left" else keys, side=side).int()
    tokens = order % len(x) if change == "other tokens" else torch.div(order, k, rounding_mode="floor")
    if change == "more tokens":
        x = torch.cat([x, x])
    rows = x.index_select(0, tokens)
    if change == "tokens overwritten":
        x.detach().mul_(1)
    hidden = rows if change.startswith("two products") else F.grouped_mm(rows, w_up.mT, offs=offsets)
    if change == "other mask":
        hidden.masked_fill_((experts >= E - 1)[:, None], 0)
    elif change == "written through a view":
        hidden[:, :4].mul_(2)
    if change.startswith("two products"):
        others = rows.flip(0) if change.endswith("other rows") else rows
        up, gate = (
            F.grouped_mm(each, w.mT, offs=offsets) for each, w in zip((rows, others), w_up.chunk(2, 1), strict=True)
        )
        if change.endswith("biases"):
            up, gate = (each + b[:, :1].repeat(1, up.shape[1])[experts] for each, b in ((up, bias), (gate, -bias)))
        activated = up * F.silu(gate)
    else:
        activated = swiglu(hidden).tanh() if change == "other activation" else swiglu(hidden)
    column = probs.flatten()[order.flip(0) if change == "other probabilities" else order].unsqueeze(1)
    if change in ("early", "early with a bias", "weighted twice"):
        activated = (activated * column).bfloat16()
    rows = F.grouped_mm(activated, w_down.mT, offs=offsets)
    if "bias" in change or change == "searched":
        rows = rows + bias[experts.flip(0) if change == "other bias" else experts]
    if not change.startswith("early") and change != "unweighted":
        rows = column * rows
    if change == "index_add":
        return torch.zeros(x.shape).index_add_(0, tokens, rows)
    if change == "like another tensor":
        return torch.zeros_like(template).index_add_(0, tokens, rows) + template
    inverse = order if change == "not the inverse" else order.argsort()
    by_slot = rows[inverse].view(k, -1, 16).transpose(0, 1) if change == "other sum" else rows[inverse].view(-1, k, 16)
    out = by_slot.sum(dim=1)
    return out + {"hidden used": hidden, "counts used": counts}.get(change, out).sum() if "used" in change else out


def compared_with_eager(change):
    function = functools.partial(written, change=change)
    inputs = *inputs_of(), Maker(torch.bfloat16, "cpu").data(E, 16)
    layer = Rewritten(function, stock=True)
    ours, theirs = layer(*inputs), function(*inputs)
    upstream = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(out, trained(inputs), upstream, materialize_grads=True) for out in (ours, theirs))
    assert ours.dtype == theirs.dtype
    for one, other in [(ours, theirs), *zip(*gradients, strict=True)]:
        assert_near(one, other, TOLERANCE)
    return layer


@pytest.mark.parametrize(
    "change",
    [
        "argsort",
        "one_hot",
        "one_hot of the matrix",
        "bincount",
        "two products",
        "two products with biases",
        "bias",
        "early",
        "early with a bias",
        "unweighted",
        "index_add",
        "more tokens",
        "counts used",
        "like another tensor",
    ],
)
def test_spellings(plain, change):
    layer = compared_with_eager(change)
    assert layer.rewrites == [FUSED]
    assert "grouped_mm" not in layer.after


NEAR_MISSES = {
    "descending": None,
    "other bins": "offsets are not proved",
    "one_hot of other ids": "offsets are not proved",
    "bins up to E": "offsets are not proved",
    "two products of other rows": "the same rows",
    "searched from the left": "offsets are not proved",
    "searched": "a negative id",
    "other tokens": "not the tokens",
    "tokens overwritten": "a mutation",
    "counts overwritten": "a mutation",
    "written through a view": "used elsewhere",
    "other mask": "masks other rows",
    "other activation": "not a named activation",
    "other probabilities": "two grouped products",
    "weighted twice": "more than once",
    "other bias": "a bias is not",
    "not the inverse": "summed back",
    "other sum": "summed back",
    "hidden used": "used elsewhere",
}


@pytest.mark.parametrize("change", NEAR_MISSES)
def test_near_misses_keep_all_but_their_products(plain, change):
    layer = compared_with_eager(change)
    assert layer.rewrites == ["F.grouped_mm -> moe_ops.grouped_mm"] * (3 if change.startswith("two") else 2)
    calls = [[line.split("(")[0].split()[-1] for line in text.splitlines()] for text in (layer.before, layer.after)]
    assert calls[0] == [name.replace("moe.", "_") for name in calls[1]]
    assert NEAR_MISSES[change] is None or NEAR_MISSES[change] in layer.declined[0]


def test_bins_up_to_e_are_exact_for_ids_from_top_k(plain):
    def layer(x, scores, *others):
        return written(x, scores.topk(k).indices, *others, None, change="bins up to E")

    x, _, *others = inputs_of()
    ours, scores = Rewritten(layer, stock=True), torch.randn(13, E)
    assert_near(ours(x, scores, *others), layer(x, scores, *others), TOLERANCE)
    assert ours.rewrites == [FUSED]


def transformers_model(family, dtype):
    pytest.importorskip("transformers")
    from ..support.hf_models import stock_model

    stock = stock_model(family, output_router_logits=False).to(dtype)
    grouped = copy.deepcopy(stock)
    grouped.set_experts_implementation("grouped_mm")
    return stock.double(), grouped


@pytest.mark.parametrize(
    ("family", "activation", "dtype"),
    [
        ("qwen3_moe", "swiglu", torch.bfloat16),
        ("qwen3_moe", "swiglu", torch.float32),
        ("gpt_oss", "swiglu_oss", torch.bfloat16),
        ("nemotron_h", "relu2", torch.bfloat16),
    ],
    ids=str,
)
def test_transformers_experts(plain, family, activation, dtype):
    """With fp32 weights transformers multiplies in fp32 even under autocast, and so does the fused layer."""
    exact, experts = (
        next(module for name, module in model.named_modules() if name.endswith(".experts"))
        for model in transformers_model(family, dtype)
    )
    # An id of E is how transformers marks a slot that another rank serves.
    experts._is_expert_parallel = True
    make, tolerance = Maker(dtype, "cpu"), TOLERANCE if dtype == torch.bfloat16 else 2e-5
    x, ids, probs = make.data(13, 32), torch.randint(E + 1, (13, k)), make.probs(13, k)
    layer = Partitioned(experts, stock=True)
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        out = layer(x, ids, probs)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x, probs)]
    expected = exact(wide[0], ids.clamp(max=E - 1), wide[1] * (ids < E))
    upstream = torch.randn_like(out)
    gradients = torch.autograd.grad(out, [x, probs, *experts.parameters()], upstream)
    wanted = torch.autograd.grad(expected, [*wide, *exact.parameters()], upstream.double())
    for ours, theirs in [(out, expected), *zip(gradients, wanted, strict=True)]:
        assert_near(ours, theirs, 2 * tolerance)
    assert out.dtype == dtype
    assert layer.rewrites == [f"stock expert layer ({activation}) -> one fused op"]


def test_a_clamped_layer_whose_floats_are_symbolic(plain):
    exact, experts = (model.model.layers[0].mlp.experts for model in transformers_model("gpt_oss", torch.float32))
    x, ids, probs = torch.randn(13, 32), torch.randint(E, (13, k)), torch.rand(13, k)
    layer = Rewritten(experts, stock=True, dynamic=True)
    for alpha in (1.702, 0.5):
        exact.alpha = experts.alpha = alpha
        assert_near(layer(x, ids, probs), exact(x.double(), ids, probs.double()), 2e-5)
    assert layer.rewrites == ["stock expert layer (swiglu_oss) -> one fused op"] * 2


@pytest.mark.parametrize(("family", "activation"), [("granitemoe", "swiglu"), ("gemma4_text", "geglu_tanh")])
def test_a_transformers_model_and_its_loss(plain, family, activation):
    """One scales its logits, and the other caps them."""
    exact, model = transformers_model(family, torch.float32)
    tokens = torch.randint(1, 61, (2, 9))
    step = Rewritten(lambda tokens: model(input_ids=tokens, labels=tokens).loss, stock=True)
    loss, expected = step(tokens), exact(input_ids=tokens, labels=tokens).loss
    gradients = (torch.autograd.grad(out, [*of.parameters()]) for out, of in ((loss, model), (expected, exact)))
    for ours, theirs in [(loss, expected), *zip(*gradients, strict=True)]:
        assert_near(ours, theirs, 1e-3)
    assert step.rewrites == [
        f"stock expert layer ({activation}) -> one fused op",
        "F.cross_entropy of a linear head -> moe_ops.linear_cross_entropy",
    ]
