"""Adapters, against float64 with the weight merged."""

import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import moe_ops
from moe_ops import LoRA

from ...support import reference
from ...support.cases import Maker
from ...support.compare import TOLERANCE, assert_matches, assert_near, in_float64, trained
from ...support.fp8 import LAYER
from ...support.paths import running_on

E, H, I = 3, 80, 24
BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
KERNELS = ("repack", "narrow", "narrow_wgrad")


def merged(w, lora):
    return w if lora is None else w + lora.scale * lora.b @ lora.a


def merged_layer(x, ids, probs, w_up, w_down, up_lora=None, down_lora=None, **options):
    return reference.experts(x, ids, probs, merged(w_up, up_lora), merged(w_down, down_lora), **options)


def merged_product(x, w, offsets, bias=None, lora=None, **options):
    return reference.grouped_mm(x, merged(w.mT, lora).mT, offsets, bias)


def adapter(m, cols, depth, rank, *, layout="plain", dtype=None):
    """Its update is as large as the weight, so no error in it can hide."""
    if not rank:
        return None
    dtype = dtype or torch.promote_types(m.dtype, FP32)
    a = m.data(E, rank, depth, scale=depth**-0.5, dtype=dtype, transposed=layout == "transposed")
    b = m.data(E, cols, rank, scale=rank**-0.5, dtype=dtype, transposed=layout == "transposed")
    if layout == "peft":
        b = b.detach().permute(1, 2, 0).contiguous().permute(2, 0, 1).requires_grad_()
    return LoRA(a, b, 0.7)


def layer(m, tokens=21, ranks=(5, 16), *, sizes=(H, I), transposed=False, bias=False, layout="peft", **options):
    width, inner = sizes
    cols = inner * (1 if options.get("activation") == "gelu" else 2)
    w_up = m.data(E, cols, width, scale=max(width, 1) ** -0.5, transposed=transposed)
    w_down = m.data(E, width, inner, scale=max(inner, 1) ** -0.5, transposed=transposed)
    options["up_lora"] = adapter(m, cols, width, ranks[0], layout=layout)
    options["down_lora"] = adapter(m, width, inner, ranks[1], layout=layout)
    if bias:
        options.update(up_bias=m.data(E, cols), down_bias=m.data(E, width))
    return (m.data(tokens, width), m.ids(tokens, 2, E), m.probs(tokens, 2), w_up, w_down), options


def frozen(tensors):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tensors)


def check_layer(function, args, options, tolerance=None):
    tolerance = tolerance or 1.5 * TOLERANCE[args[0].dtype]
    return assert_matches(function, merged_layer, args, options, tolerance=tolerance)


def swiglu(hidden):
    gate, up = hidden.chunk(2, 1)
    return F.silu(gate) * up


LAYERS = {
    "tall tiles": (BF16, dict(tokens=70, bias=True)),
    "GPT-OSS": (torch.float16, dict(activation="swiglu_oss", transposed=True, bias=True, ranks=(16, 1))),
    "transposed halves": (BF16, dict(transposed=True, layout="transposed", capacity=6)),
    "up alone, rank 256": (BF16, dict(ranks=(256, 0), layout="plain", activation="gelu")),
    "down alone, odd widths": (FP32, dict(ranks=(0, 33), sizes=(19, 11))),
    "fp64": (FP64, dict(sizes=(20, 9), bias=True)),
    "a function": (BF16, dict(activation=swiglu, sizes=(32, 16))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer(eager, name):
    dtype, settings = LAYERS[name]
    check_layer(moe_ops.experts, *layer(eager.maker(dtype), **settings))
    eager.assert_ran(*KERNELS, "grouped_mm" if name == "a function" else "up_projection")


@pytest.mark.parametrize("name", ["sm80", "compiled"])
def test_frozen_weights_without_tma_and_compiled(name):
    with running_on(name) as path:
        (*inputs, w_up, w_down), options = layer(path.maker())
        _, gradients = check_layer(path(moe_ops.experts), (*inputs, *frozen((w_up, w_down))), options)
        path.assert_ran(*KERNELS, "up_projection")
        assert not path.ran("wgrad")
    factors = [*options["up_lora"][:2], *options["down_lora"][:2]]
    assert [each.stride() for each in gradients[2:]] == [each.stride() for each in factors]


def test_a_wide_layer_permutes_and_fuses_the_activations_gradient(kernels):
    (*inputs, w_up, w_down), options = layer(kernels.maker(), tokens=50, sizes=(16, 2064), ranks=(3, 72))
    check_layer(moe_ops.experts, (*inputs, *frozen((w_up, w_down))), options)
    kernels.assert_ran("permute", "activation_gradient")


def test_any_strides_and_dtypes(eager):
    m = eager.maker()
    (x, *rest), _ = layer(m, sizes=(32, 8), ranks=(0, 0))
    shared, sliced = m.data(1, 4, 32, scale=0.1).expand(E, 4, 32), m.data(E, 16, 8, dtype=FP64)[..., ::2]
    expert_last = m.data(4, 8, E, scale=0.2, dtype=torch.float16).permute(2, 0, 1)
    options = dict(up_lora=LoRA(shared, sliced, 1), down_lora=LoRA(expert_last, m.data(E, 32, 4), -0.5))
    check_layer(moe_ops.experts, (x.mT.contiguous().mT, *rest), options)
    eager.assert_ran(*KERNELS)


@pytest.mark.parametrize("place", range(4))
def test_one_factor_trains_alone(path, place):
    args, options = frozen(layer(path.maker(), tokens=5, sizes=(16, 8)))
    [*options["up_lora"][:2], *options["down_lora"][:2]][place].requires_grad_()
    _, gradients = check_layer(moe_ops.experts, args, options)
    assert len(gradients) == 1


@pytest.mark.parametrize(("dtype", "tokens", "ranks"), [(BF16, 3, (40, 3)), (FP64, 1, (0, 17)), (BF16, 18, (4, 0))])
def test_without_gradients(eager, dtype, tokens, ranks):
    (x, ids, *rest), options = frozen(layer(eager.maker(dtype), tokens, ranks, sizes=(40, 16), bias=True))
    check_layer(moe_ops.experts, (x, ids.clamp(min=0, max=E - 1), *rest), options)
    eager.assert_ran(*(("few_up", "few_down") if tokens <= 16 else ("narrow", "up_projection")))


@pytest.mark.parametrize("settings", [dict(tokens=0), dict(capacity=0)], ids=str)
def test_no_rows_give_zero_gradients(eager, settings):
    _, gradients = check_layer(moe_ops.experts, *layer(eager.maker(), **settings))
    assert len(gradients) == 8 and not any(each.any() for each in gradients)


def test_a_width_of_zero(eager):
    m = eager.maker(FP32)
    args, options = layer(m, ranks=(0, 0), sizes=(8, 0), bias=True)
    options["up_lora"] = LoRA(m.data(E, 2, 8), m.data(E, 0, 2))
    options["down_lora"] = LoRA(m.data(E, 2, 0), m.data(E, 8, 2))
    check_layer(moe_ops.experts, args, options)


def test_fp8(path):
    args, options = layer(path.maker(), tokens=12, sizes=(32, 16), fp8="row")
    check_layer(moe_ops.experts, args, options, LAYER)


@pytest.mark.parametrize(("rows", "transposed", "rank"), [(110, True, 80), (9, False, 3), (0, True, 2)])
def test_the_product(eager, rows, transposed, rank):
    m = eager.maker()
    offsets = m.ints([rows // 3, rows // 3, rows * 9 // 10])
    args = (
        m.data(rows, 40),
        m.data(E, 40, 24, scale=40**-0.5, dtype=FP32, transposed=transposed),
        offsets,
        m.data(E, 24),
    )
    options = dict(lora=adapter(m, 24, 40, rank, dtype=BF16 if rank == 3 else FP32), out_dtype=FP32)
    assert_matches(moe_ops.grouped_mm, merged_product, args, options, tolerance=TOLERANCE[BF16])
    eager.assert_ran(*(KERNELS if rows else ()))


def test_rows_past_the_groups_may_hold_nan(path):
    m = path.maker()
    x, w, lora = m.data(9, 16), m.data(E, 16, 8).detach(), adapter(m, 8, 16, 4)
    upstream, offsets = torch.randn(9, 8, dtype=BF16, device=path.device), m.ints([2, 2, 6])

    def results(x, upstream):
        y = moe_ops.grouped_mm(x, w, offsets, lora=lora)
        return y, *torch.autograd.grad(y, (x, lora.a, lora.b), upstream)

    spoiled = [each.index_fill(0, m.ints([6, 7, 8], torch.int64), torch.nan) for each in (x, upstream)]
    assert all(map(torch.equal, results(*spoiled), results(x, upstream)))


def test_a_handwritten_layer_keeps_its_adapters_when_compiled(plain):
    def handwritten(x, ids, probs, w_up, w_down, up_lora, down_lora):
        routing = moe_ops.route(ids, E)
        hidden = moe_ops.grouped_mm(moe_ops.permute(x, routing), w_up.mT, routing.offsets, lora=up_lora)
        rows = moe_ops.grouped_mm(swiglu(hidden), w_down.mT, routing.offsets, lora=down_lora)
        return moe_ops.unpermute(rows, routing, probs)

    check_layer(torch.compile(handwritten, fullgraph=True), *layer(plain.maker(FP32)))


def test_a_python_activation_compiles_whole(plain):
    compiled = torch.compile(lambda *args, **kw: moe_ops.experts(*args, **kw), fullgraph=True, backend="aot_eager")
    check_layer(compiled, *layer(plain.maker(FP32), activation=swiglu))


@pytest.mark.parametrize("tokens", [2, 21])
def test_a_program_exported_without_gradients_still_trains(plain, tokens):
    class Layer(torch.nn.Module):
        def forward(self, args, factors):
            return moe_ops.experts(*args, up_lora=LoRA(*factors[:2], 0.7), down_lora=LoRA(*factors[2:], 0.7))

    def through(program, *args, up_lora, down_lora):
        return program(args, (*up_lora[:2], *down_lora[:2]))

    (x, ids, *rest), options = layer(plain.maker(FP32), tokens)
    args = (x, ids.clamp(min=0, max=E - 1), *rest)
    exported = through(lambda *given: torch.export.export(Layer(), given), *frozen(args), **frozen(options))
    check_layer(functools.partial(through, exported.run_decompositions().module()), args, options)


def test_a_saved_program_takes_an_adapter(plain):
    class Layer(torch.nn.Module):
        def forward(self, *args, **options):
            return moe_ops.experts(*args, **options)

    case, file = layer(plain.maker(FP32), tokens=5, sizes=(16, 8)), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), *frozen(case)), file)
    check_layer(torch.export.load(io.BytesIO(file.getvalue())).module(), *case)


@pytest.mark.parametrize("transposed", [False, True])
def test_fakes_agree(path, transposed):
    def results(args, options):
        y = moe_ops.experts(*args, **options)
        leaves = [each for each in tree_leaves((args, options)) if getattr(each, "requires_grad", False)]
        return [(each.shape, each.stride(), each.dtype) for each in (y, *torch.autograd.grad(y.sum(), leaves))]

    case = layer(path.maker(), tokens=4, sizes=(16, 8), transposed=transposed)
    with FakeTensorMode() as mode:
        fake = results(*tree_map_only(torch.Tensor, mode.from_tensor, case))
    assert fake == results(*case)


def test_the_probabilities_may_come_first(plain):
    (x, ids, probs, w_up, w_down), options = layer(plain.maker(FP64))
    maps = moe_ops.route(ids, E)[:3]

    def early(x, ids, probs, w_up, w_down, up_lora, down_lora):
        options = ("swiglu", 0.0, 0.0, True, None, None, None, *up_lora, *down_lora)
        return torch.ops.moe._routed_experts(x, *maps, probs, w_up, w_down, None, None, *options)

    check_layer(early, (x, ids, probs, w_up, w_down), options)


def test_autocast(plain):
    args, options = layer(plain.maker(FP32))
    with torch.autocast("cpu", BF16):
        y = moe_ops.experts(*args, **options)
    assert y.dtype == BF16
    assert_near(y, merged_layer(*in_float64(args), **in_float64(options)), 1.5 * TOLERANCE[BF16])


@pytest.mark.parametrize("activation", ["swiglu", swiglu], ids=["named", "function"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (
            lambda a, b: LoRA(a.mT, b),
            ValueError,
            r"up_lora.a must have shape \[E, r, in\] = \[3, r, 80\], got \[3, 80, 5\]",
        ),
        (lambda a, b: LoRA(a, b[..., :4]), ValueError, r"up_lora.b must have shape \[E, out, r\] = \[3, 48, 5\]"),
        (lambda a, b: LoRA(a[:, :0], b[..., :0]), ValueError, "the rank of up_lora, must be at least 1"),
        (lambda a, b: LoRA(a.int(), b), TypeError, "up_lora.a must have one of the dtypes"),
        (lambda a, b: LoRA(a, b.to("meta")), ValueError, "up_lora.b must be on the device"),
        (lambda a, b: LoRA(a, None), TypeError, "must be tensors"),
        (lambda a, b: LoRA(a, b, torch.ones(())), TypeError, "up_lora.scale must be a Python number"),
        (lambda a, b: LoRA(a, b, torch.inf), ValueError, "up_lora.scale must be finite"),
        (lambda a, b: (a, b), TypeError, "up_lora must be a moe_ops.LoRA"),
    ],
)
def test_a_bad_adapter_is_refused(activation, spoil, error, message):
    args, options = layer(Maker(FP32, "cpu"))
    with pytest.raises(error, match=message):
        moe_ops.experts(*args, activation=activation, up_lora=spoil(*options["up_lora"][:2]))


def test_the_product_names_the_shape_that_it_expects():
    m = Maker(FP32, "cpu")
    with pytest.raises(ValueError, match=r"grouped_mm: lora.a must have shape \[E, r, in\] = \[3, r, 16\]"):
        moe_ops.grouped_mm(m.data(4, 16), m.data(E, 16, 8), m.ints([1, 2, 4]), lora=adapter(m, 16, 8, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        dict(tokens=6000, sizes=(2048, 768), ranks=(16, 16)),
        dict(tokens=3000, sizes=(512, 2304), ranks=(256, 40), bias=True),
        dict(tokens=3000, sizes=(2880, 1440), ranks=(8, 72), transposed=True, activation="swiglu_oss"),
    ],
    ids=["gathered", "permuted", "GPT-OSS"],
)
def test_full_tiles_repeat_their_bits_in_a_cuda_graph(kernels, settings):
    (*inputs, w_up, w_down), options = layer(kernels.maker(), **settings)
    args = (*inputs, *frozen((w_up, w_down)))
    # The clamp's slope jumps at its limit, which rounding would cross.
    options["limit"] = 100.0
    check_layer(moe_ops.experts, args, options)
    upstream = torch.randn_like(args[0])

    def step():
        y = moe_ops.experts(*args, **options)
        return y.detach(), *torch.autograd.grad(y, trained((args, options)), upstream)

    # Leaves that no earlier pass has used, since autograd remembers the stream of that pass.
    args, options = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), (args, options))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    graph.replay()
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))
    kernels.assert_ran(*KERNELS, "up_projection")
