"""In fp16, what is still to be weighted or summed may exceed the range that the result keeps to."""

import pytest
import torch
import torch.nn.functional as F

import moe_ops

from ...support import reference
from ...support.compare import TOLERANCE, assert_near

H = I = 32
FORMS = {
    "fused": {},
    "biases": dict(down_bias=torch.ones(2, H)),
    "function": dict(activation=F.relu),
    "lora": dict(down_lora=moe_ops.LoRA(torch.full((2, 1, I), 2.0**-8), torch.ones(2, H, 1))),
    "fp8": dict(fp8="row"),
    "quantised": {},
}


def run(path, form, tokens, probs, w_up, w_down, upstream):
    """The result and the gradients of the tokens and the probabilities: ours, and in float64."""
    x, ids = torch.ones(tokens, H), torch.tensor([[0, 1]]).repeat(tokens, 1)
    weights = [torch.tensor(each)[:, None, None].repeat(1, H, I) for each in (w_up, w_down)]
    given = (x, ids, torch.tensor([probs]).repeat(tokens, 1), *weights), dict(activation="relu") | FORMS[form]
    found = []
    for function, dtype in ((path(moe_ops.experts), torch.float16), (reference.experts, torch.float64)):
        (x, ids, probs, *weights), options = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda each, dtype=dtype: each.to(path.device, dtype if each.is_floating_point() else None),
            given,
        )
        if dtype == torch.float64:
            for side, lora in enumerate((None, options.pop("down_lora", None))):
                weights[side] = weights[side] + (0 if lora is None else lora.b @ lora.a)
        elif form == "quantised":
            weights = [moe_ops.quantize_weight(w, "int8") for w in weights]
        leaves = [x.requires_grad_(), (probs := probs.float().requires_grad_())] if upstream else []
        y = function(x, ids, probs, *weights, **options)
        found.append([y, *(torch.autograd.grad(y, leaves, torch.full_like(y, upstream)) if upstream else ())])
    for ours, exact in zip(*found, strict=True):
        assert_near(ours, exact, TOLERANCE[torch.float16])
    return found[0]


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("form", FORMS)
def test_an_experts_output_may_exceed_fp16(path, form, tokens):
    """The outputs are 256 and 102,400."""
    (y,) = run(path, form, tokens, probs=(0.9, 0.1), w_up=(1.0, 1.0), w_down=(0.25, 100.0), upstream=0)
    assert 10_400 < y.min() <= y.max() < 10_500


@pytest.mark.parametrize("form", ["fused", "function", "quantised"])
def test_an_unweighted_gradient_may_exceed_fp16(path, form):
    """The second activation's is 102,400 before its probability."""
    run(path, form, 20, probs=(0.9, 0.1), w_up=(2.0**-10, 2.0**-10), w_down=(0.25, 100.0), upstream=32.0)


@pytest.mark.parametrize("form", ["fused", "fp8", "quantised"])
def test_the_experts_gradients_of_a_token_may_cancel(path, form):
    """They are 131,072 and -98,304."""
    run(path, form, 20, probs=(1.0, 1.0), w_up=(1.0, 1.0), w_down=(1.0, -0.75), upstream=128.0)
