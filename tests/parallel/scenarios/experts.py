"""`moe_ops.parallel.experts` against one process's float64 loop over the experts."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from moe_ops import LoRA, parallel, quantize_weight

from ...support import reference
from ...support.compare import TOLERANCE, assert_near
from ...support.paths import generated_code, op_calls_in
from .registry import Collectives, scenario

E, K, H, I = 8, 3, 16, 24


def uneven():
    return [7, 12, 5, 9][: dist.get_world_size()]


def within_rows(ids, ranks, rows_per_pair):
    """`ids` without the slots that come after a rank's first `rows_per_pair`."""
    ids = ids.clone()
    for rank in range(ranks):
        ids.view(-1)[(ids.flatten() // (E // ranks) == rank).nonzero()[rows_per_pair:]] = -1
    return ids


def check(
    tokens, layer=parallel.experts, *, ids_in=(-1, E + 1), dtype=torch.float32, weight_dtype=None, bias=False,
    device="cpu", frozen=(), tolerance=None, widths=(H, I), gate=False, rank_of_lora=0, packed=None, **options,
):  # fmt: skip
    """One step with `tokens[r]` tokens on rank `r`. Ids repeat within a token, and by default some name no expert."""
    rank, ranks, (hidden, inner) = dist.get_rank(), dist.get_world_size(), widths
    share = slice(rank * E // ranks, (rank + 1) * E // ranks)
    up = inner if options.get("activation") in ("relu2", torch.tanh) else 2 * inner
    shapes = {"w_up": (E, up, hidden), "w_down": (E, hidden, inner)}
    shapes |= {"up_bias": (E, up), "down_bias": (E, hidden)} if bias else {}
    shapes |= dict.fromkeys(("w_gate", "w_up"), (E, inner, hidden)) if gate else {}
    shapes |= {"a": (E, rank_of_lora, hidden), "b": (E, up, rank_of_lora)} if rank_of_lora else {}
    weights = {name: (torch.randn(shape) / hidden**0.5).to(weight_dtype or dtype) for name, shape in shapes.items()}
    xs, upstreams = ([torch.randn(count, hidden).to(dtype) for count in tokens] for _ in range(2))
    ids, probs = [torch.randint(*ids_in, (count, K)) for count in tokens], [torch.rand(count, K) for count in tokens]

    own = {"x": xs[rank], "probs": probs[rank], **{name: weight[share] for name, weight in weights.items()}}
    own = {name: value.to(device, copy=True).requires_grad_(name not in frozen) for name, value in own.items()}
    given = dict(own)
    for name in ("w_up", "w_down") if packed else ():
        given[name] = quantize_weight(own.pop(name).detach(), packed)
        weights[name] = quantize_weight(weights[name].to(device), packed).dequantize(torch.float32).cpu()
    if rank_of_lora:
        given["up_lora"] = LoRA(given.pop("a"), given.pop("b"), 2.0)
    y = layer(expert_ids=ids[rank].to(device), **given, num_experts=E, **options)
    y.backward(upstreams[rank].to(device, y.dtype))

    wide = {name: weight.double().requires_grad_() for name, weight in weights.items()}
    xs, probs = ([each.double().requires_grad_() for each in tensors] for tensors in (xs, probs))
    if rows_per_pair := options.pop("rows_per_pair", None):
        ids = [within_rows(each, ranks, rows_per_pair) for each in ids]
    options = {name: value for name, value in options.items() if name not in ("group", "exchange", "dropped")}
    merged = dict(wide)
    if rank_of_lora:
        merged["w_up"] = merged["w_up"] + 2 * merged.pop("b") @ merged.pop("a")
    expected = [reference.experts(*routed, **merged, **options) for routed in zip(xs, ids, probs, strict=True)]
    torch.autograd.backward(expected, [upstream.double() for upstream in upstreams])

    tolerance = tolerance or TOLERANCE[y.dtype]
    assert_near(y, expected[rank], tolerance)
    gradients = {"x": xs[rank].grad, "probs": probs[rank].grad, **{name: w.grad[share] for name, w in wide.items()}}
    for name, leaf in own.items():
        if name in frozen:
            assert leaf.grad is None
        else:
            assert leaf.grad.dtype == leaf.dtype
            assert_near(leaf.grad, gradients[name], tolerance, name)
    assert not own["probs"].requires_grad or not own["probs"].grad[(ids[rank] < 0) | (ids[rank] >= E)].any()
    return y


def check_every_load(layer=parallel.experts, scale=1, **options):
    """Uneven counts; a rank that receives nothing; nothing sent at all; one expert for all; a rank without tokens."""
    ranks = dist.get_world_size()
    for ids_in in ((-1, E + 1), (E // ranks, E), (-1, 0), (E - 1, E)):
        check([scale * count for count in uneven()], layer, ids_in=ids_in, **options)
    for _ in range(2):
        check([4 * scale, 0, 6 * scale, 0][:ranks], layer, **options)


def check_every_form(widths=(64, 64), **options):
    options = dict(options, widths=widths, dtype=torch.bfloat16)
    check(uneven(), gate=True, **options)
    check(uneven(), packed="int8", rank_of_lora=3, **options)
    check(uneven(), fp8="block", tolerance=0.15, **options)


def check_fp16_terms(device="cpu", **options):
    """Each rank's part of the result and of the tokens' gradient is beyond fp16, and the parts nearly cancel."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    like = dict(device=device, dtype=torch.float16)
    w_up, w_down = torch.eye(16, **like).unsqueeze(0) * 256, torch.eye(16, **like).unsqueeze(0) * [512, -480][rank % 2]
    ids, probs = torch.tensor([[0, 1]], device=device), torch.ones(1, 2, device=device)
    for activation in ("relu", torch.relu):
        x = torch.ones(1, 16, **like, requires_grad=True)
        layer = functools.partial(parallel.experts, num_experts=ranks, activation=activation, **options)
        y = layer(x, ids, probs, w_up, w_down)
        assert y.dtype == torch.float16 and (y == 256 * 32).all()
        if activation == "relu":  # a function's backward rounds each slot's gradient, on one rank too
            assert (torch.autograd.grad(y.sum(), x)[0] == 256 * 32).all()


def check_reuse(device="cpu", dtype=torch.float32, widths=(H, I), **options):
    """Two micro-batches go through three layers, of which one is checkpointed, and then back in the same order."""
    rank, ranks, (hidden, inner) = dist.get_rank(), dist.get_world_size(), widths
    share = slice(rank * E // ranks, (rank + 1) * E // ranks)
    weights = [(torch.randn(E, *shape) / hidden**0.5).to(dtype) for shape in ((2 * inner, hidden), (hidden, inner))]
    batches = [
        [
            (torch.randn(count, hidden).to(dtype), torch.randint(E, (3, count, K)), torch.rand(count, K))
            for count in counts
        ]
        for counts in (uneven(), [0, 3, 8, 0][:ranks])
    ]

    def loss(layer, weights, x, ids, probs):
        x = x + layer(x, ids[0], probs, *weights)
        x = x + checkpoint(layer, x, ids[1], probs, *weights, use_reentrant=False)
        return (x + layer(x, ids[2], probs, *weights)).double().square().sum()

    own = [each[share].to(device, copy=True).requires_grad_() for each in weights]
    layer = functools.partial(parallel.experts, num_experts=E, **options)
    inputs = [[each.to(device, copy=True) for each in batch[rank]] for batch in batches]
    for each in [loss(layer, own, x.requires_grad_(), *choices) for x, *choices in inputs]:
        each.backward()
    wide = [each.double().requires_grad_() for each in weights]
    for batch, (x, _, _) in zip(batches, inputs, strict=True):
        xs = [each[0].double().requires_grad_() for each in batch]
        sum(loss(reference.experts, wide, x, *each[1:]) for x, each in zip(xs, batch, strict=True)).backward()
        assert_near(x.grad, xs[rank].grad, 3 * TOLERANCE[dtype], "x")
    for ours, theirs in zip(own, wide, strict=True):
        assert_near(ours.grad, theirs.grad[share], 3 * TOLERANCE[dtype], "weight")


@scenario()
def experts_match_one_process(_):
    check_every_load(bias=True)
    check([0] * dist.get_world_size())
    check([1] * dist.get_world_size(), dtype=torch.float64, tolerance=1e-6)


@scenario()
def experts_with_fixed_rows(_):
    check_every_load(bias=True, rows_per_pair=12 * K)
    check_every_load(rows_per_pair=3)


@scenario(2)
def dropped_slots_are_counted_once(_):
    dropped, ids = torch.zeros((), dtype=torch.int64), torch.tensor([[0, 1, -1], [2, 7, E], [3, 0, 0]])
    shapes = (3, H), (3, K), (E // 2, 2 * I, H), (E // 2, H, I)
    x, *rest = (torch.randn(shape, requires_grad=True) for shape in shapes)
    layer = functools.partial(parallel.experts, num_experts=E, rows_per_pair=2, dropped=dropped)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for calls, call in enumerate([layer, functools.partial(checkpoint, layer, use_reentrant=False), compiled], 1):
        call(x, ids, *rest).sum().backward()
        assert dropped == 4 * calls


@scenario()
def experts_in_chunks(_):
    exchange = parallel.AllToAll(chunks=3)
    check_every_load(bias=True, exchange=exchange)
    check(uneven(), exchange=exchange, capacity=2)
    check_reuse(exchange=exchange)


@scenario(2)
def a_chunk_travels_while_another_is_multiplied(_):
    with Collectives(also=("wait_tensor", "_experts", "_experts_backward")) as seen:
        check(uneven(), exchange=parallel.AllToAll(chunks=2))
    in_flight, beside_products = 0, []
    for name in seen.names:
        in_flight += {"all_to_all_single": 1, "wait_tensor": -1}.get(name, 0)
        beside_products += [in_flight] * name.startswith("_experts")
    assert beside_products == [2, 1, 1, 2] and in_flight == 0


@scenario(2)
def every_form_crosses_ranks(_):
    check_every_form()
    check_every_form(rows_per_pair=20)
    check_reuse()


@scenario(2)
def fp16_terms_do_not_overflow(_):
    check_fp16_terms()
    check_fp16_terms(rows_per_pair=2)
    check(uneven(), dtype=torch.float16, bias=True)
    check(uneven(), dtype=torch.float16, fp8="row", tolerance=0.15)


@scenario()
def experts_take_the_options(_):
    check(uneven(), capacity=2)
    check(uneven(), activation="swiglu_oss", alpha=1.5, limit=0.5, bias=True)
    check(uneven(), activation="relu2", rows_per_pair=5)
    check_every_load(activation=torch.tanh, bias=True)
    check(uneven(), group=init_device_mesh("cpu", (dist.get_world_size(),)))
    check(uneven(), frozen=("x", "probs"))
    check(uneven(), frozen=("w_up", "w_down"))
    check(uneven(), functools.partial(checkpoint, parallel.experts, use_reentrant=False))


@scenario(2)
def experts_in_fp8(_):
    for recipe in ("tensor", "row", "block"):
        # A few tokens' errors scatter too widely for the bound.
        check_every_load(fp8=recipe, dtype=torch.bfloat16, tolerance=0.15, scale=4)
    with Collectives() as seen:
        check(uneven(), fp8="block", dtype=torch.bfloat16, tolerance=0.15, widths=(160, 16), rows_per_pair=20)
    # The choices, the tokens and their two scales, and then the results.
    assert seen.bytes[:4] == [2 * 20 * each for each in (8, 160, 2 * 4, 2 * 160)]
    torch.compiler.reset()
    compiled = torch.compile(parallel.experts, backend="aot_eager", fullgraph=True)
    check(uneven(), compiled, fp8="row", dtype=torch.bfloat16, tolerance=0.15, exchange=parallel.AllToAll(chunks=2))


@scenario()
def fp32_experts_with_bf16_tokens(_):
    assert check(uneven(), dtype=torch.bfloat16, weight_dtype=torch.float32).dtype == torch.bfloat16
    with Collectives() as seen:
        y = check(uneven(), torch.autocast("cpu", torch.bfloat16)(parallel.experts), rows_per_pair=40)
    assert y.dtype == torch.bfloat16
    assert seen.bytes[1] == dist.get_world_size() * 40 * H * 2


@scenario()
def exchanged_bytes_follow_the_formula(_):
    ranks, tokens = dist.get_world_size(), 6
    # All of a token's experts are on the next rank, so it travels once.
    ids = (torch.arange(K) % 2 + (dist.get_rank() + 1) % ranks * E // ranks).expand(tokens, K)
    shapes = (tokens, H), (tokens, K), (E // ranks, 2 * I, H), (E // ranks, H, I)
    x, *rest = (torch.randn(shape, requires_grad=True) for shape in shapes)
    with Collectives() as seen:
        parallel.experts(x, ids, *rest, num_experts=E).sum().backward()
    rows, choices = tokens * H * 4, tokens * 8 * K
    assert set(seen.names) == {"all_to_all_single"}
    assert seen.bytes == [8 * ranks, choices, rows, rows, rows, rows, choices]

    with Collectives() as seen:
        parallel.experts(x, ids, *rest, num_experts=E, rows_per_pair=5).sum().backward()
    rows, choices = ranks * 5 * H * 4, ranks * 5 * 8
    assert seen.bytes == [choices, rows, rows, rows, rows, choices]


@scenario()
def bad_experts_are_refused_before_any_collective(_):
    share = E // dist.get_world_size()
    good = dict(x=torch.ones(2, H), expert_ids=torch.ones(2, K).long(), probs=torch.ones(2, K), num_experts=E)
    good |= dict(w_up=torch.ones(share, 2 * I, H), w_down=torch.ones(share, H, I))
    flat = init_device_mesh("cpu", (1, dist.get_world_size()))
    for change, error, words in [
        ({"num_experts": 7}, ValueError, r"num_experts must be a multiple of the \d ranks.*got 7"),
        ({"num_experts": 2 * E}, ValueError, f"w_up and w_down must hold this rank's {2 * share} of the 16"),
        ({"probs": torch.ones(3, K)}, ValueError, "probs must have shape"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"limit": -1.0}, ValueError, "limit must be at least 0"),
        ({"alpha": float("nan")}, ValueError, "alpha must be finite"),
        ({"alpha": torch.tensor(1.0)}, TypeError, "alpha must be a Python number"),
        ({"rows_per_pair": 0}, ValueError, "rows_per_pair must be at least 1"),
        ({"exchange": "ring"}, ValueError, "exchange must be 'all_to_all', 'symmetric' or"),
        ({"exchange": "symmetric", "rows_per_pair": 4}, ValueError, "rows_per_pair needs exchange='all_to_all'"),
        ({"dropped": torch.zeros(())}, TypeError, "dropped must have one of the dtypes int64"),
        ({"w_gate": torch.ones(share, I, H)}, ValueError, "w_up must have shape"),
        ({"capacity": -1}, ValueError, "capacity must be at least 0"),
        ({"group": flat}, ValueError, "group must be a one-dimensional mesh"),
        ({"group": [0, 1]}, TypeError, "group must be a ProcessGroup"),
    ]:
        with Collectives() as seen, pytest.raises(error, match=f"moe_ops.parallel.experts: {words}"):
            parallel.experts(**good | change)
        assert not seen.names
    with pytest.raises(RuntimeError, match="symmetric memory is unavailable, since it needs CUDA devices"):
        parallel.experts(**good, exchange="symmetric")


@scenario(2)
def a_callable_activation_is_checked_and_cast(_):
    shapes = (5, H), (5, K), (E // 2, I, H), (E // 2, H, I)
    x, *rest = (torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
    layer = functools.partial(parallel.experts, x, torch.randint(E, (5, K)), *rest, num_experts=E)
    assert torch.equal(layer(activation=lambda hidden: hidden.float().relu()), layer(activation=torch.relu))
    with pytest.raises(ValueError, match=r"moe_ops.parallel.experts: activation must return \[R, I\]"):
        layer(activation=lambda hidden: hidden[:, 1:])


@scenario(2)
def experts_under_inductor_compile_once_for_any_sizes(_):
    torch.compiler.reset()
    compiled = torch.compile(parallel.experts, fullgraph=True, dynamic=True)
    with generated_code() as codes:
        check([11, 6], compiled)
        check([5, 0], compiled)  # an empty input has a graph of its own
    assert "_experts" in op_calls_in(codes[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_every_load(compiled)


@scenario(2)
def experts_compile_whole(_):
    torch.compiler.reset()
    compiled = torch.compile(parallel.experts, backend="aot_eager", fullgraph=True)
    for ids_in in ((-1, E + 1), (E // 2, E)):
        check([7, 0], compiled, ids_in=ids_in, activation=torch.tanh, bias=True, capacity=3)


@scenario(2)
def fixed_rows_compile_without_reading_a_tensor(_):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    check_every_load(torch.compile(parallel.experts, backend=counter, fullgraph=True, dynamic=True), rows_per_pair=6)
    assert counter.graphs
    assert not any(read in graph.code for graph in counter.graphs for read in (".item()", ".cpu()"))
