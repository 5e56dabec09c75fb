"""Every sample call, in every way that it can run."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..support.cases import CASES, Maker, case
from ..support.compare import TOLERANCE, assert_matches, trained
from ..support.paths import generated_code, op_calls_in, templates_in

every_case = pytest.mark.parametrize("sample", CASES, ids=str)
SMALL = "permute-padded permute_probs-padded unpermute-weighted sort_chunks-rank3 grouped_mm-odd experts-odd"
SMALL += " linear_cross_entropy-options linear_cross_entropy-per_token token_logprobs-options"
small_cases = pytest.mark.parametrize("sample", [case(name) for name in SMALL.split()], ids=str)
# The loss's chunk loops stay ops. So does the check that lets a bad label raise on the CPU.
CALLED_OPS = {"_reduced_loss", "_reduced_loss_backward", "_token_stats_backward", "_checked_labels"}
# Each of these activations shares its layout with another sample that is compiled, and uses no other operation.
ALIKE = ["geglu", "reglu", "relu2", "silu", "relu", "swiglu_oss", "swiglu_oss_halves", "swiglu_clamp_before"]


def check(sample, dtype, path, function=None):
    if not sample.kernels:
        path.allow_no_kernel()
    args, kwargs = sample.make(path.maker(dtype))
    return assert_matches(function or sample.function, sample.reference, args, kwargs, tolerance=TOLERANCE[dtype])


@every_case
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.every_version), torch.float32], ids=str
)
def test_values_and_gradients(path, sample, dtype):
    check(sample, dtype, path)
    path.assert_ran(*sample.kernels)


def test_fused_down_backward_with_some_gradients(kernels):
    if kernels.device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper fuses it")
    sample = case("experts-wide")
    args, kwargs = sample.make(Maker(torch.bfloat16, kernels.device))
    for trains in ((0, 4), (2, 4)):
        some = [arg.detach().requires_grad_(index in trains) for index, arg in enumerate(args)]
        assert_matches(sample.function, sample.reference, some, kwargs, tolerance=TOLERANCE[torch.bfloat16])
    kernels.assert_ran("down_backward")
    assert "activation_backward" not in kernels.launched


@small_cases
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_other_dtypes(path, sample, dtype):
    check(sample, dtype, path)
    path.assert_ran(sample.kernels[0])


def marked_if_first(sample):
    """The first sample of each op and set of kernels is compiled by every release."""
    first = next(each for each in CASES if (each.op, each.kernels) == (sample.op, sample.kernels))
    return pytest.param(sample, marks=[pytest.mark.every_version] if sample is first else [])


@pytest.mark.parametrize("sample", [marked_if_first(sample) for sample in CASES if sample.name not in ALIKE], ids=str)
def test_compiled(kernels, sample):
    function = torch.compile(lambda *args, **kwargs: sample.function(*args, **kwargs), fullgraph=True)
    with generated_code() as codes:
        check(sample, torch.bfloat16, kernels, function)
    called = {op for code in codes for op in op_calls_in(code)}
    templates = {name for code in codes for name in templates_in(code)}
    assert called <= CALLED_OPS
    assert [job for job in sample.kernels if not kernels.ran(job)] == []
    if not called - {"_checked_labels"}:
        assert not kernels.launched
    if not sample.kernels:
        assert not templates & {"grouped_mm", "wgrad", "up_projection", "logit_stats"}


@small_cases
def test_compiled_without_kernels(plain, sample):
    check(sample, torch.float32, plain, torch.compile(lambda *a, **k: sample.function(*a, **k), fullgraph=True))
    assert plain.graphs


@small_cases
def test_gradcheck(path, sample):
    args, kwargs = sample.make(Maker(torch.float64, path.device))
    leaves = trained((args, kwargs))

    def function(*values):
        replaced = dict(zip(map(id, leaves), values, strict=True))
        new_args, new_kwargs = tree_map_only(torch.Tensor, lambda leaf: replaced.get(id(leaf), leaf), (args, kwargs))
        return sample.function(*new_args, **new_kwargs)

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    path.assert_ran(sample.kernels[0])


@pytest.mark.every_version
@small_cases
def test_opcheck(path, sample):
    args, kwargs = sample.make(Maker(torch.float32, path.device))
    assert set(torch.library.opcheck(sample.function.default, args, kwargs).values()) == {"SUCCESS"}


@every_case
def test_meta_agrees_with_eager(plain, sample):
    def described(args, kwargs):
        outputs = tree_leaves(sample.function(*args, **kwargs))
        total = sum(output.sum() for output in outputs if output.requires_grad)
        results = [*outputs, *torch.autograd.grad(total, trained((args, kwargs)))]
        return [(result.shape, result.stride() if result.numel() else None, result.dtype) for result in results]

    real = sample.make(Maker(torch.bfloat16, "cpu"))
    meta = tree_map_only(torch.Tensor, lambda t: t.detach().to("meta").requires_grad_(t.requires_grad), real)
    assert described(*meta) == described(*real)
