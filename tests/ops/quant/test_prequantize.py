"""fp8 as a form of the fused layer, and the copies that `prequantize` makes for it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import moe_ops

from ...support import reference
from ...support.compare import assert_matches
from ...support.fp8 import BLOCKS, LAYER
from .test_fp8 import layer_case

STALE = "w_up has changed since prequantize"


def step(x, ids, probs, weights, leaves, **options):
    y = moe_ops.experts(x, ids, probs, *weights, **options)
    return y, *torch.autograd.grad(y, (x, probs, *leaves), torch.ones_like(y))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", BLOCKS)
def test_copies_give_the_same_bits(path, recipe):
    (x, ids, probs, *weights), options = layer_case(path.device, 20, fp8=recipe)
    weights[1] = weights[1].detach().float().mT.contiguous().mT.requires_grad_()
    expected = step(x, ids, probs, weights, weights, **options)
    in_each_call = path.launched.count("quantize")
    copies = [moe_ops.prequantize(w, recipe) for w in weights]
    path.launched.clear()
    found = step(x, ids, probs, copies, weights, **options)
    assert_same(found, expected)
    assert found[-1].dtype == torch.float32 and found[-1].stride() == weights[1].stride()
    assert path.launched.count("quantize") <= max(in_each_call - 4, 0)
    path.assert_ran("up_projection", "wgrad")


@pytest.mark.parametrize("transposed", [False, True])
def test_the_peaks_of_a_stack(path, transposed):
    w = torch.randn(3, 40, 150, device=path.device).bfloat16()
    expected = w.double().abs().amax((1, 2))
    w[1].view(-1)[w[1].abs().argmin()] = torch.nan
    found = torch.ops.moe._peaks(w.mT if transposed else w)
    assert torch.equal(found.view(torch.float32).flatten().double(), expected)
    path.assert_ran("quantize")


def test_backward_takes_the_peaks_that_forward_found(fast):
    (x, ids, probs, *weights), options = layer_case(fast.device, 20, fp8="tensor")
    weights[0].detach()[1, 2, 3] = -100.0
    copies = [moe_ops.prequantize(w, "tensor") for w in weights]
    fast.launched.clear()
    expected = step(x, ids, probs, copies, weights, **options)
    of_rows = fast.launched.count("quantize")
    fast.launched.clear()
    y = fast(moe_ops.experts)(x, ids, probs, *weights, **options)
    assert_same((y, *torch.autograd.grad(y, (x, probs, *weights), torch.ones_like(y))), expected)
    assert fast.name == "compiled" or fast.launched.count("quantize") == of_rows + 2 * 3


@pytest.mark.parametrize("form", ["function", "gate", "sorted", "one of the two"])
def test_every_form_takes_them(plain, form):
    (x, ids, probs, w_up, w_down), _ = layer_case("cpu", 20)

    def layer(made):
        if form == "function":
            swiglu = lambda hidden: F.silu(hidden[:, :160]) * hidden[:, 160:]  # noqa: E731
            return moe_ops.experts(x, ids, probs, made(w_up), made(w_down), activation=swiglu, fp8="row")
        if form == "gate":
            gate, up = map(made, w_up.chunk(2, 1))
            return moe_ops.experts(x, ids, probs, up, made(w_down), w_gate=gate, fp8="row")
        if form == "sorted":
            return moe_ops.grouped_mlp(x, made(w_up), made(w_down), torch.tensor([3, 3, 9, 18]), fp8="row")
        return moe_ops.experts(x, ids, probs, w_up, made(w_down), fp8="row")

    results = layer(lambda w: moe_ops.prequantize(w, "row")), layer(lambda w: w)
    assert_same(*[(y, *torch.autograd.grad(y.sum(), (x, w_up, w_down))) for y in results])


@pytest.mark.parametrize("change", ["in place", "data", "fused optimiser", "new data", "dtype"])
def test_a_stale_copy_raises(plain, change):
    (x, ids, probs, w_up, w_down), _ = layer_case("cpu", 5)
    w_up = torch.nn.Parameter(w_up.float())
    made = moe_ops.prequantize(w_up, "block")
    if change == "in place":
        w_up.detach()[3, 77, 99] += 1
    elif change == "data":
        w_up.data[2] *= 1.0001
    elif change == "fused optimiser":
        w_up.grad = torch.randn_like(w_up)
        torch.optim.AdamW([w_up], fused=True).step()
    else:
        w_up.data = torch.randn_like(w_up) if change == "new data" else w_up.data.bfloat16()
    with pytest.raises(RuntimeError, match=STALE):
        moe_ops.experts(x, ids, probs, made, w_down, fp8="block")


@pytest.mark.every_version
def test_compiled_code_takes_new_copies_and_refuses_stale_ones(plain):
    (x, ids, probs, *weights), _ = layer_case("cpu", 5)
    compiled = torch.compile(moe_ops.experts, fullgraph=True, backend="aot_eager")
    for again in (False, True):
        copies = [moe_ops.prequantize(w, "block") for w in weights]
        with torch.compiler.set_stance("fail_on_recompile" if again else "default"):
            y = compiled(x, ids, probs, *copies, fp8="block")
        found = y, *torch.autograd.grad(y, (x, probs, *weights), torch.ones_like(y))
        assert_same(found, step(x, ids, probs, weights, weights, fp8="block"))
        weights[0].detach().mul_(2)
    with pytest.raises(RuntimeError, match=STALE):
        compiled(x, ids, probs, *copies, fp8="block")


def test_what_does_not_fit_is_refused(plain):
    (x, ids, probs, w_up, w_down), _ = layer_case("cpu", 5)
    up, down = moe_ops.prequantize(w_up, "row"), moe_ops.prequantize(w_down, "row")
    for fp8 in ("block", None):
        with pytest.raises(ValueError, match=f"w_up was prequantised for fp8='row', got fp8={fp8!r}"):
            moe_ops.experts(x, ids, probs, up, down, fp8=fp8)
    with pytest.raises(ValueError, match="w_up must have shape"):
        moe_ops.experts(x, ids, probs, down, up, fp8="row")
    with pytest.raises(ValueError, match=r"prequantize: recipe must be one of .* got 'e4m3'"):
        moe_ops.prequantize(w_up, "e4m3")
    with pytest.raises(ValueError, match=r"prequantize: w must have shape \[E, out, in\]"):
        moe_ops.prequantize(w_up[0], "row")
    with pytest.raises(ValueError, match="needs weights of the format 'fp8', got 'int8'"):
        moe_ops.prequantize(moe_ops.quantize_weight(w_up, "int8"), "block")
    with pytest.raises(TypeError, match="w must be a tensor or a QuantizedWeight, got Prequantized"):
        moe_ops.prequantize(up, "row")


@pytest.mark.parametrize("recipe", BLOCKS)
def test_backward_keeps_what_it_does_in_16_bits(plain, recipe):
    def kept(fp8):
        arguments, sizes = layer_case("cpu", 50)[0], []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes), lambda _: None):
            moe_ops.experts(*arguments, fp8=fp8)
        return sum(sizes)

    assert kept(recipe) == kept(None)


@pytest.mark.parametrize(("recipe", "copies"), [("block", False), ("block", True), ("row", False)])
def test_frozen_weights_with_adapters(path, recipe, copies):
    (x, ids, probs, *dense), _ = layer_case(path.device, 40)
    stored = [moe_ops.QuantizedWeight("fp8", *moe_ops.quantize(w, BLOCKS[recipe][1][::-1])) for w in dense]
    weights = [moe_ops.prequantize(w, recipe) if copies else w for w in stored]
    factors = [path.maker().data(4, *shape, scale=0.2) for w in dense for shape in ((8, w.shape[2]), (w.shape[1], 8))]
    path.launched.clear()

    def ours(x, probs, *factors):
        adapters = dict(up_lora=moe_ops.LoRA(*factors[:2], 0.5), down_lora=moe_ops.LoRA(*factors[2:], 0.5))
        return moe_ops.experts(x, ids, probs, *weights, fp8=recipe, **adapters)

    def exact(x, probs, *factors):
        pairs = zip(stored, factors[::2], factors[1::2], strict=True)
        return reference.experts(x, ids, probs, *[w.dequantize(torch.float64) + 0.5 * b @ a for w, a, b in pairs])

    assert_matches(ours, exact, (x, probs, *factors), tolerance=LAYER)
    path.assert_ran("up_projection", "narrow")
    if path.launched:  # the rows of both directions' products, or with row scales only forward's
        assert path.launched.count("quantize") == (4 if recipe == "block" else 2)
        assert path.launched.count("transpose") == (2 if recipe == "block" and not copies else 0)


@pytest.mark.parametrize("recipe", ["block", "tensor"])
def test_fp32_rows_take_their_weight_gradients_in_fp8(kernels, recipe):
    (x, ids, probs, *weights), _ = layer_case(kernels.device, 30)
    x, *weights = (each.detach().float().requires_grad_() for each in (x, *weights))
    assert_matches(moe_ops.experts, reference.experts, (x, ids, probs, *weights), dict(fp8=recipe), tolerance=LAYER)
    assert kernels.launched.count("scaled_wgrad") == 2


@pytest.mark.parametrize("compiles", [False, True])
def test_modules_make_their_copies_once_for_all_micro_batches(plain, compiles):
    model = moe_ops.nn.MoE(32, 24, 4, 2, num_shared_experts=1, fp8="block")
    twin, batches = copy.deepcopy(model), torch.randn(2, 9, 32)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for _ in range(2):
        with moe_ops.nn.prequantized(model):
            assert model.state_dict().keys() == twin.state_dict().keys()
            for x in batches:
                run(x).output.square().sum().backward()
        for x in batches:
            twin(x).output.square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    with pytest.raises(RuntimeError, match=STALE), moe_ops.nn.prequantized(model):
        model.experts.w_up.detach().mul_(2)
        run(batches[0])
    model(batches[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_copied_inside_the_block_is_outside_it(plain, duplicate):
    model, x = moe_ops.nn.MoE(32, 24, 4, 2, fp8="block"), torch.randn(9, 32)
    with moe_ops.nn.prequantized(model):
        twin = duplicate(model)
    for each in (model, twin):
        each.experts.w_up.detach().mul_(2)
    assert torch.equal(twin(x).output, model(x).output)
    with moe_ops.nn.prequantized(twin):
        assert torch.equal(twin(x).output, model(x).output)


def test_a_block_that_could_do_nothing_is_refused():
    with pytest.raises(ValueError, match="Experts has no experts that run in fp8"):
        moe_ops.nn.prequantized(moe_ops.nn.Experts(2, 8, 8)).__enter__()
    model = moe_ops.nn.Experts(2, 8, 8, fp8="row")
    with moe_ops.nn.prequantized(model), pytest.raises(RuntimeError, match="inside another such block"):
        moe_ops.nn.prequantized(model).__enter__()
