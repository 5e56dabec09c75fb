"""Liger's loss module against its definition on whole logits."""

import pytest
import torch
import torch.nn.functional as F

from moe_ops.integrations.liger import LigerFusedLinearCrossEntropyLoss

from ..support.compare import assert_matches, assert_near

T, H, V = 9, 8, 11
REPORTS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
WEIGHTED = {"ce_weight": torch.linspace(0.2, 3, V), "lse_square_scale": 0.1}
OPTIONS = {
    "default": {},
    "options": {"softcap": 2.0, "lse_square_scale": 0.1, "label_smoothing": 0.2, "accum_dtype": torch.bfloat16},
    "weighted": WEIGHTED,
    "scaled": {**WEIGHTED, "use_token_scaling": True, "label_smoothing": 0.2, "softcap": 2.0},
}


def operands(device="cpu"):
    w, x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((V, H), (T, H), (V,)))
    target = torch.randint(V, (T,), device=device)
    target[:3], target[3] = F.linear(x, w, bias).argmax(-1)[:3], -100
    return w, x, target, bias


def definition(module, w, x, target, bias):
    """The loss, its z-loss part and the logits."""
    logits, counted = F.linear(x, w, bias), target != -100
    if module.softcap:
        logits = module.softcap * torch.tanh(logits / module.softcap)
    weight = logits.new_ones(V) if module.ce_weight is None else module.ce_weight.to(logits)
    losses = F.cross_entropy(logits, target, weight, reduction="none", label_smoothing=module.label_smoothing)
    z_losses = module.lse_square_scale * logits.logsumexp(-1).square() * counted
    if module.use_token_scaling:
        probability = logits.softmax(-1).gather(1, target.clamp(min=0)[:, None])[:, 0].detach()
        losses, z_losses = losses * probability, z_losses * probability
    if module.reduction == "mean":
        losses, z_losses = losses / weight[target[counted]].sum(), z_losses / counted.sum()
    if module.reduction != "none":
        losses, z_losses = losses.sum(), z_losses.sum()
    return losses + z_losses, z_losses, logits


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", OPTIONS)
def test_loss_and_gradients(plain, name, reduction):
    module = LigerFusedLinearCrossEntropyLoss(**OPTIONS[name], reduction=reduction)
    assert_matches(module, lambda *args: definition(module, *args)[0], operands(), tolerance=2e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_reports(path, reduction):
    module = LigerFusedLinearCrossEntropyLoss(**WEIGHTED, **REPORTS, reduction=reduction).to(path.device)
    arguments = operands(path.device)
    output, (loss, z_loss, logits), target = module(*arguments), definition(module, *arguments), arguments[2]
    correct = (logits.argmax(-1) == target).float()
    assert_near(output.loss, loss, 2e-5)
    assert_near(output.z_loss, z_loss, 2e-5)
    assert_near(output.token_accuracy, correct if reduction == "none" else correct.sum() / (T - 1), 1e-6)
    assert torch.equal(output.predicted_tokens, logits.argmax(-1).masked_fill(target == -100, -1))
    assert output.loss.requires_grad and not output.z_loss.requires_grad
    assert not module.state_dict()
    path.assert_ran("logit_stats")


def test_all_ignored(plain):
    w, x, _, _ = operands()
    output = LigerFusedLinearCrossEntropyLoss(**WEIGHTED, return_token_accuracy=True)(w, x, torch.full((T,), -100))
    assert (output.loss, output.token_accuracy, output.z_loss, output.predicted_tokens) == (0, 0, None, None)
    assert not any(gradient.any() for gradient in torch.autograd.grad(output.loss, (w, x)))


@pytest.mark.parametrize("options", [{}, WEIGHTED | REPORTS], ids=["default", "reports"])
def test_compiles_whole(plain, options):
    module, arguments = LigerFusedLinearCrossEntropyLoss(**options), operands()
    output = torch.compile(module, backend="aot_eager", fullgraph=True)(*arguments)
    assert_near(output.loss if options else output, definition(module, *arguments)[0], 2e-5)


def test_errors(plain):
    for name, value in {"reduction": "max", "label_smoothing": 2, "softcap": 0, "lse_square_scale": -1}.items():
        with pytest.raises(ValueError, match=f"LigerFusedLinearCrossEntropyLoss: {name} must be"):
            LigerFusedLinearCrossEntropyLoss(**{name: value})
    w, x, target, _ = operands()
    with pytest.raises(ValueError, match="the second argument"):
        LigerFusedLinearCrossEntropyLoss()(x, w, target)
    with pytest.raises(ValueError, match=r"ce_weight must have shape \[V\] = \[11\]"):
        LigerFusedLinearCrossEntropyLoss(torch.ones(3))(w, x, target)


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("lse_square_scale", [0.3, 0.5, 0.0, 1.0, 0.2], WEIGHTED),
        ("label_smoothing", [0.3, 0.5, 1.0, 0.0, 0.2], {"use_token_scaling": True}),
        ("softcap", [0.3, 0.5, 1.0, None, 2.0], {}),
    ],
)
def test_a_float_that_changes_under_the_compiler(plain, name, values, options):
    module = LigerFusedLinearCrossEntropyLoss(**options)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for value in values:
        setattr(module, name, value)
        assert_matches(compiled, lambda *args: definition(module, *args)[0], operands(), tolerance=2e-5)
