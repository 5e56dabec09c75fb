"""Each argument of each op, wrong as a new user would get it. Eager, meta, fake and compiled code say the same."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

import moe_ops

T, k, E, R, H, I, V = 6, 2, 3, 12, 8, 5, 7
FP8 = torch.float8_e4m3fn


def floats(*shape):
    return torch.randn(shape)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def valid(op):
    """A call that works, by keyword."""
    routing, offsets, probs = moe_ops.route(ints(T, k), E), torch.tensor([2, 2, R]), floats(T, k)
    head = dict(input=floats(T, H), linear_weight=floats(V, H), target=ints(T), linear_bias=floats(V))
    weights = dict(w_up=floats(E, 2 * I, H), w_down=floats(E, H, I), up_bias=floats(E, 2 * I), down_bias=floats(E, H))
    scaled = dict(xq=floats(R, H).to(FP8), wq=floats(E, H, I).to(FP8), x_scale=floats(R, 1), w_scale=floats(E, 1, I))
    return {
        "route": dict(expert_ids=ints(T, k), num_experts=E),
        "top_k": dict(logits=floats(T, E), k=k, selection_bias=floats(E)),
        "route_mask": dict(mask=ints(T, E).bool(), num_rows=R),
        "permute": dict(x=floats(T, H), routing=routing),
        "permute_probs": dict(probs=probs, routing=routing),
        "unpermute": dict(rows=floats(R, H), routing=routing, probs=probs),
        "sort_chunks": dict(rows=floats(R, H), sizes=torch.tensor([4, 8]), order=torch.tensor([1, 0])),
        "grouped_mm": dict(x=floats(R, H), w=floats(E, H, I), offsets=offsets, bias=floats(E, I)),
        "grouped_mm_wgrad_": dict(out=floats(E, H, I), x=floats(R, H), dy=floats(R, I), offsets=offsets),
        "experts": dict(x=floats(T, H), expert_ids=ints(T, k), probs=probs, **weights),
        "grouped_mlp": dict(x=floats(R, H), offsets=offsets, **weights),
        "quantize": dict(x=floats(R, H), block=(1, -1)),
        "scaled_grouped_mm": dict(**scaled, offsets=offsets, bias=floats(E, I)),
        "linear_cross_entropy": dict(**head, weight=floats(V)),
        "token_logprobs": head,
        "token_scores": head,
        "linear_divergence": dict(
            input=floats(T, H), linear_weight=floats(V, H), teacher_input=floats(T, I), teacher_weight=floats(V, I)
        ),
    }[op]


OPS = [name for name in moe_ops.__all__ if hasattr(torch.ops.moe, name)]
TENSORS = [(op, name) for op in OPS for name, value in valid(op).items() if isinstance(value, torch.Tensor)]
DIFFERENTIABLE = "permute permute_probs unpermute sort_chunks grouped_mm experts linear_cross_entropy token_logprobs"
every_tensor = pytest.mark.parametrize(("op", "name"), TENSORS)
every_differentiable_op = pytest.mark.parametrize("op", DIFFERENTIABLE.split())


def error_of(function, arguments):
    with pytest.raises(Exception) as caught:
        function(**arguments)
    return caught.value


def agreed_message(op, *, compiled=True, **changes):
    """The message of the changed call, which must be the same however it runs."""
    function, arguments = getattr(moe_ops, op), valid(op) | changes
    error = error_of(function, arguments)
    assert isinstance(error, (TypeError, ValueError))
    assert str(error).startswith(f"moe_ops.{op}: ")
    others = [error_of(function, tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments))]
    with FakeTensorMode() as mode:
        others.append(error_of(function, tree_map_only(torch.Tensor, mode.from_tensor, arguments)))
    assert [repr(other) for other in others] == [repr(error)] * 2
    if compiled:  # Dynamo wraps the error in one of its own
        traced = torch.compile(lambda **given: function(**given), backend="eager", dynamic=True)
        assert str(error) in str(error_of(traced, arguments)).replace("\\'", "'")
    return str(error).removeprefix(f"moe_ops.{op}: ")


@every_tensor
def test_wrong_dtype(op, name):
    good = valid(op)[name]
    wrong = torch.complex64 if good.is_floating_point() else torch.float32
    message = agreed_message(op, compiled=False, **{name: good.to(wrong)})
    assert name in message and str(wrong) in message and ";" in message


@every_tensor
def test_wrong_rank(op, name):
    message = agreed_message(op, compiled=False, **{name: valid(op)[name].flatten()[0]})
    assert name in message


@every_tensor
def test_wrong_device(op, name):
    arguments = valid(op)
    if sum(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(arguments)) == 1:
        assert all(result.is_meta for result in getattr(moe_ops, op)(**arguments | {name: arguments[name].to("meta")}))
        return
    error = error_of(getattr(moe_ops, op), arguments | {name: arguments[name].to("meta")})
    assert str(error).startswith(f"moe_ops.{op}: ") and str(error).endswith("move it with .to()")
    assert name in str(error) and "meta" in str(error)


@every_tensor
def test_not_a_dense_tensor(op, name):
    function, arguments = getattr(moe_ops, op), valid(op)
    sparse = torch.ones(arguments[name].shape).to_sparse()
    assert str(error_of(function, arguments | {name: sparse})) == (
        f"moe_ops.{op}: {name} must be a dense tensor, got a torch.sparse_coo one; pass {name}.to_dense()"
    )
    # The dispatcher words this one, and names the op too.
    assert f"argument '{name}' but instead found type 'list" in str(error_of(function, arguments | {name: [1, 2]}))
    if "bias" not in name and (op, name) not in (("unpermute", "probs"), ("linear_cross_entropy", "weight")):
        assert agreed_message(op, compiled=False, **{name: None}) == f"{name} must be a tensor, got None"


LOSS = "linear_cross_entropy"
MISTAKES = [
    ("route", dict(expert_ids=ints(2, T, k)), "[T, k], got [2, 6, 2]; merge the leading dimensions with expert_ids."),
    ("route", dict(expert_ids=ints(T)), "[T, k], got [6]; add the missing dimension with unsqueeze"),
    ("route", dict(expert_ids=floats(T, k)), "got torch.float32; convert it with .to()"),
    ("route", dict(num_experts=0), "must be at least 1, got 0"),
    ("route", dict(align=0), "must be at least 1, got 0"),
    ("route", dict(capacity=-1), "must be at least 0, got -1"),
    ("route_mask", dict(num_rows=-1), "must be at least 0, got -1"),
    ("route_mask", dict(align=-8), "must be at least 1, got -8"),
    ("route_mask", dict(mask=ints(T, 0)), "must be at least 1, got 0"),
    ("permute", dict(x=floats(R, H)), "[T, H] = [6, H], got [12, 8]"),
    ("permute", dict(routing=ints(T, k)), "must be the Routing that route() returns, got a tensor"),
    ("permute_probs", dict(probs=floats(T, E)), "[T, k] = [6, 2], got [6, 3]"),
    ("unpermute", dict(rows=floats(T, H)), "[R, H] = [12, H], got [6, 8]"),
    ("unpermute", dict(probs=floats(k, T)), "[T, k] = [6, 2], got [2, 6]; if it is transposed, pass probs.mT"),
    ("sort_chunks", dict(order=ints(3)), "[chunks] = [2], got [3]"),
    ("grouped_mm", dict(w=floats(E, I, H)), "[E, K, N] = [E, 8, N], got [3, 5, 8]; if it is transposed, pass w.mT"),
    ("grouped_mm", dict(offsets=ints(E + 1)), "[E] = [3], got [4]; it holds each group's end, without a leading 0"),
    ("grouped_mm", dict(bias=floats(E, H)), "[E, N] = [3, 5], got [3, 8]"),
    ("grouped_mm", dict(out_dtype=torch.int32), "torch.float64, got torch.int32"),
    ("grouped_mm", dict(fp8="rowwise"), "'block', got 'rowwise'; did you mean 'row'?"),
    ("grouped_mm_wgrad_", dict(out=floats(E, H, I).bfloat16()), "dtypes float32, got torch.bfloat16"),
    ("grouped_mm_wgrad_", dict(out=floats(E, I, H)), "[E, 8, 5], got [3, 5, 8]; if it is transposed, pass out.mT"),
    ("grouped_mm_wgrad_", dict(dy=floats(T, I)), "[R, N] = [12, N], got [6, 5]"),
    ("experts", dict(x=floats(2, T, H)), "[T, H], got [2, 6, 8]; merge the leading dimensions with x.flatten(0, 1)"),
    ("experts", dict(expert_ids=ints(R, k)), "[T, k] = [6, k], got [12, 2]"),
    ("experts", dict(probs=floats(T, E)), "[T, k] = [6, 2], got [6, 3]"),
    ("experts", dict(w_up=floats(E, I, H)), "[E, 2I, H] = [3, 10, 8], got [3, 5, 8]"),
    ("experts", dict(w_up=floats(E, H, 2 * I)), "if it is transposed, pass w_up.mT"),
    ("experts", dict(up_bias=floats(E, I)), "[3, 10], got [3, 5]"),
    ("experts", dict(down_bias=floats(E, I)), "[E, H] = [3, 8], got [3, 5]"),
    ("experts", dict(activation="SwiGLU"), "got 'SwiGLU'; did you mean 'swiglu'?"),
    ("experts", dict(activation=torch.relu), "must return [R, I] = [12, 5] to suit w_down, got [12, 10]"),
    ("experts", dict(activation=torch.nn.ReLU), "got the class ReLU; pass ReLU()"),
    ("experts", dict(activation=lambda hidden: hidden.chunk(2, 1)), "must return a tensor, got tuple"),
    ("experts", dict(fp8="e4m3"), "must be one of None, 'tensor', 'row', 'block', got 'e4m3'"),
    ("experts", dict(capacity=-1), "must be at least 0, got -1"),
    ("experts", dict(limit=-1.0), "must be at least 0, got -1.0"),
    ("experts", dict(alpha=math.nan), "must be finite, got nan"),
    ("experts", dict(alpha=floats()), "must be a Python number, got a tensor; pass float(alpha)"),
    ("quantize", dict(block=(128,)), "must be two sizes"),
    ("quantize", dict(block=(0, 128)), "each positive or -1 for a whole dimension, got (0, 128)"),
    ("quantize", dict(dtype=torch.int8), "torch.float8_e5m2, got torch.int8"),
    ("scaled_grouped_mm", dict(wq=floats(E, I, H).to(FP8)), "if it is transposed, pass wq.mT"),
    ("scaled_grouped_mm", dict(out_dtype=FP8), "torch.float64, got torch.float8_e4m3fn"),
    (LOSS, dict(linear_weight=floats(H, V)), "[V, H] = [V, 8], got [8, 7]; if it is transposed, pass linear_weight.mT"),
    (LOSS, dict(target=ints(T - 1)), "the shape of input without its last dimension, [6], got [5]"),
    (LOSS, dict(linear_bias=floats(H)), "[V] = [7], got [8]"),
    (LOSS, dict(weight=floats(T)), "[V] = [7], got [6]"),
    (LOSS, dict(weight=floats(V).requires_grad_()), "has no gradient; pass weight.detach()"),
    (LOSS, dict(reduction="avg"), "must be one of 'mean', 'sum', 'none', got 'avg'"),
    (LOSS, dict(label_smoothing=1.5), "must be in [0, 1], got 1.5"),
    (LOSS, dict(softcap=0.0), "must be positive or None, got 0.0"),
    (LOSS, dict(logit_scale=math.inf), "must be finite, got inf"),
    (LOSS, dict(logit_scale=floats().requires_grad_()), "got a tensor; multiply input and linear_bias by it instead"),
    (LOSS, dict(z_loss=-1.0), "must be finite and at least 0, got -1.0"),
    ("token_logprobs", dict(target=ints(T, 1)), "without its last dimension, [6], got [6, 1]"),
    ("token_logprobs", dict(softcap=-30.0), "must be positive or None, got -30.0"),
]


@pytest.mark.parametrize(("op", "change", "words"), MISTAKES, ids=[f"{op}-{min(each)}" for op, each, _ in MISTAKES])
def test_mistakes(op, change, words):
    # Dynamo takes seconds over a bad callable, and all three are refused in one place.
    activation = change.get("activation")
    message = agreed_message(op, compiled=not callable(activation) or activation is torch.relu, **change)
    assert next(iter(change)) in message
    assert words in message


def test_too_many_slots():
    with pytest.raises(ValueError, match=r"route: T \* k must be at most 2\*\*30, got 2147483648; split the batch"):
        moe_ops.route(torch.empty(2**30, 2, dtype=torch.int32, device="meta"), E)


def _maps(row_of_slot):
    return torch.tensor(row_of_slot).view(T, k), torch.arange(R)


BAD_VALUES = [
    ("grouped_mm", dict(offsets=torch.tensor([6, 2, 4])), "offsets[1] = 2 after 6; for group sizes, pass their cumsum"),
    ("grouped_mm", dict(offsets=torch.tensor([2, 2, R + 1])), "at most R = 12, got offsets[2] = 13"),
    ("grouped_mm", dict(offsets=torch.tensor([-1, 2, R]), fp8="block"), "got offsets[0] = -1"),
    ("grouped_mm_wgrad_", dict(offsets=torch.tensor([6, 2, 4])), "offsets[1] = 2 after 6"),
    ("scaled_grouped_mm", dict(offsets=torch.tensor([6, 2, 4])), "offsets[1] = 2 after 6"),
    ("permute", dict(routing=_maps([*range(1, R + 1)])), "row_of_slot must hold -1 or values below 12, got 12"),
    ("unpermute", dict(routing=_maps([0] * R)), "must be each other's inverse; use route()"),
    ("sort_chunks", dict(sizes=torch.tensor([4, 9])), "sum to at most the 12 rows"),
    ("sort_chunks", dict(order=torch.tensor([1, 1])), "order must name every chunk once, got one without 0"),
]


@pytest.mark.parametrize(("op", "change", "words"), BAD_VALUES, ids=[each[0] for each in BAD_VALUES])
def test_bad_values_raise_on_the_cpu(op, change, words):
    message = str(error_of(getattr(moe_ops, op), valid(op) | change))
    assert message.startswith(f"moe_ops.{op}: ") and words in message


def as_function(op):
    """The sum of the op's first result as a function of its first argument, and a value for that."""
    (name, value), *rest = valid(op).items()
    return lambda given: tree_leaves(getattr(moe_ops, op)(**{name: given}, **dict(rest)))[0].square().sum(), value


@every_differentiable_op
def test_second_derivatives_raise(plain, op):
    function, x = as_function(op)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(function(x.requires_grad_()), x, create_graph=True)


@every_differentiable_op
def test_forward_mode_and_torch_func_derivatives_raise(plain, op):
    function, x = as_function(op)

    def with_a_dual():
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, x))

    attempts = [
        with_a_dual,
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.func.grad(function)(x),
        lambda: torch.func.jvp(torch.vmap(function), (x[None],), (x[None],)),
    ]
    for attempt in attempts:
        with pytest.raises(NotImplementedError, match=rf"moe_ops\.{op}: .* forward-mode AD or a torch\.func deriv"):
            attempt()


@every_differentiable_op
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_is_a_loop(plain, op):
    function, x = as_function(op)
    batch = torch.stack([x, 2 * x]).requires_grad_()
    results, expected = torch.vmap(function)(batch), torch.stack([function(each) for each in batch])
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), batch)[0] for each in (results, expected)))
