"""Checks a function's results and gradients against a float64 reference."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Bounds on the error's norm over the reference's: a few roundings in each dtype.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-11}


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().to(actual.device).double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_near(actual, expected, tolerance, what="result"):
    """A NaN fails, and so does anything but zeros where the reference is all zeros."""
    assert actual.shape == expected.shape, f"{what}: {actual.shape} against {expected.shape}"
    if not expected.is_floating_point():
        assert torch.equal(actual.cpu(), expected.cpu()), what
        return
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{what}: relative error {error:.3g} against {tolerance:.3g}"


def in_float64(arguments):
    def widen(tensor):
        return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, widen, arguments)


def trained(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def assert_matches(function, reference, args, kwargs=None, *, tolerance):
    """Compare results, and the gradients under a random upstream one. Returns both, from `function`."""
    kwargs = kwargs or {}
    wide_args, wide_kwargs = in_float64((args, kwargs))
    outputs, expected = tree_leaves(function(*args, **kwargs)), tree_leaves(reference(*wide_args, **wide_kwargs))
    for index, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
        assert_near(ours, theirs, tolerance, f"output {index}")
    inputs = trained((args, kwargs))
    if not inputs:
        return outputs, ()
    pairs = [(ours, theirs) for ours, theirs in zip(outputs, expected, strict=True) if ours.is_floating_point()]
    upstream = [torch.randn_like(ours) for ours, _ in pairs]
    gradients = torch.autograd.grad([ours for ours, _ in pairs], inputs, upstream)
    wanted = torch.autograd.grad(
        [theirs for _, theirs in pairs], trained((wide_args, wide_kwargs)), in_float64(upstream), materialize_grads=True
    )
    for index, (leaf, ours, theirs) in enumerate(zip(inputs, gradients, wanted, strict=True)):
        assert ours.dtype == leaf.dtype
        assert_near(ours, theirs, tolerance, f"gradient {index}")
    return outputs, gradients
