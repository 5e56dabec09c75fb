"""`linear_divergence`. A chunk of both sides' logits at a time gives the loss and, in forward, its gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import divergence as plain
from ..._runtime.dtypes import sum_dtype
from ..._values.head import IGNORED, Head
from ..common.checks import INTEGERS, Checks
from ..common.dtypes import operand_dtype
from ..common.library import backward_of, call, composite, inner, ops
from .dense import joined
from .labels import as_rows, as_tokens
from .labels import mark as mark_labels
from .operands import (
    HEAD,
    HEAD_BUNDLES,
    LINEAR_BUNDLES,
    Linear,
    Rule,
    head_flags,
    head_gradients,
    on_device,
    padded_width,
    taken,
)
from .summed_loss import EarlyGradients, fake_early_gradients, lacks


class _Teacher(NamedTuple):
    """The teacher's part of a schema. It shares the student's `count`."""

    teacher_x: Tensor
    teacher_w: Tensor
    teacher_bias: Tensor | None
    teacher_scale: Tensor | None
    teacher_cap: Tensor | None


def _teacher_head(given: _Teacher, count: Tensor | None) -> Head:
    x, w, bias, scale, cap = given
    return Head(x=x, w=w, bias=bias, labels=None, scale=scale, cap=cap, count=count)


_SIDES = (
    f"{HEAD}, Tensor teacher_x, Tensor teacher_w, Tensor? teacher_bias, Tensor? teacher_scale, Tensor? teacher_cap,"
    " Tensor? mix, str kind"
)
_BUNDLES = dict(HEAD_BUNDLES, given=_Teacher, teacher=_teacher_head)


@inner(
    f"_divergence_rows({_SIDES}, int width) -> (Tensor, Tensor, Tensor)",
    plain=plain.divergence_rows,
    program=lambda: _kernels.head.divergence.divergence_rows,
    varying=("x", "teacher_x"),
    bundles=_BUNDLES,
)
def _divergence_rows(x: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's divergence, the student's entropy, and the gradient of the scaled logits, if `width` is not 0.

    `kind` is "forward", "reverse" or "mixed", and for the last `mix` holds beta and 1 - beta.
    """
    losses, entropy = (x.new_empty(x.shape[0], dtype=sum_dtype(x.dtype)) for _ in range(2))
    return losses, entropy, x.new_empty(x.shape[0], width)


def _chunk_rows(tokens: int) -> int:
    """A chunk takes 10 bytes a logit. A long batch takes long ones, which hide the traffic on the weight's sum."""
    return 512 if tokens <= 4096 else 1024 if tokens < 16384 else 2048


def _diverge(
    head: Head, given: _Teacher, mix: Tensor | None, kind: str, row_weight: Tensor, wanted: list[bool]
) -> tuple[Tensor, ...]:
    tokens, width = head.x.shape[0], padded_width(head.w.shape[0]) if any(wanted) else 0
    factors = row_weight.clone() if head.scale is None else row_weight * head.scale
    gradients, losses, entropies, step = EarlyGradients(head, wanted), [], [], _chunk_rows(tokens)
    for rows, part in head.chunks(step):
        loss, entropy, grad = call(
            "_divergence_rows", *part, *given._replace(teacher_x=given.teacher_x[rows]), mix, kind, width
        )
        losses.append(loss)
        entropies.append(entropy)
        gradients.add(rows, part, grad, factors[rows])
        del grad
    each, entropy = (joined(parts or [factors.new_empty(0)]) for parts in (losses, entropies))
    return (each * row_weight).sum(), each, entropy, *gradients.results()


@inner(
    f"_divergence({_SIDES}, Tensor row_weight, bool[] wanted, Tensor? master)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    everywhere=_diverge,
    bundles=_BUNDLES,
)
def _divergence(x: Tensor, w: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    """The weighted sum, each token's divergence and entropy, and the sum's early gradients."""
    each, entropy, _ = _divergence_rows(x, 0)
    return each.new_empty(()), each, entropy, *fake_early_gradients(x, w, wanted)


def _save(
    ctx: Any,
    output: tuple[Tensor, ...],
    head: Head,
    given: _Teacher,
    mix: Tensor | None,
    kind: str,
    row_weight: Tensor,
    wanted: list[bool],
    master: Tensor | None,
) -> None:
    _, _, entropy, *early = output
    ctx.kind, ctx.made, ctx.w_dtype = kind, wanted, (head.w if master is None else master).dtype
    ctx.mark_non_differentiable(entropy, *early)
    ctx.save_for_backward(*head, *given, mix, row_weight, *early)


@backward_of("_divergence", setup=_save)
def _gradient(
    ctx: Any, names: set[str], d_sum: Tensor | None, d_each: Tensor | None, *unused: None
) -> dict[str, Tensor]:
    saved = iter(ctx.saved_tensors)
    head, given = taken(Head, saved), taken(_Teacher, saved)
    mix, row_weight, dx, *others = saved
    wanted, early = head_flags(names), [dx, *others]
    if d_each is not None:
        # Tokens' own gradients can scale the rows of `dx`, but come too late for any sum over tokens.
        if d_sum is None and names == {"x"} and not lacks(wanted, ctx.made):
            return {"x": call("_scale_rows", dx, torch.where(row_weight == 0, 0, d_each / row_weight), dx.dtype)}
        row_weight = d_each if d_sum is None else d_each + d_sum * row_weight
        d_sum = row_weight.new_ones(())
    if d_each is not None or lacks(wanted, ctx.made):
        _, _, _, *early = call("_divergence", *head, *given, mix, ctx.kind, row_weight.contiguous(), wanted, None)
    gradients = call("_reduced_loss_backward", head.x, head.w, head.count, d_sum, *early, ctx.w_dtype, wanted)
    return head_gradients(gradients, head.bias)


def _operands(linear: Linear, rule: Rule, dtype: torch.dtype) -> tuple[Head, Tensor | None]:
    """fp16 has too little range for the logits' gradient, so its values are multiplied as fp32."""
    if dtype != torch.float16:
        return linear.head(rule, dtype)
    bias = None if linear.bias is None else linear.bias.half().float()
    return Linear(linear.input.half().float(), linear.weight.half().float(), bias).head(rule, torch.float32)


_ARGUMENTS = (
    "Tensor input, Tensor linear_weight, Tensor teacher_input, Tensor teacher_weight, Scalar beta=0.0,"
    " Scalar temperature=1.0, Tensor? mask=None, str reduction='mean', Tensor? linear_bias=None, Scalar? softcap=None,"
    " Scalar logit_scale=1.0, Tensor? teacher_bias=None, Scalar? teacher_softcap=None, Scalar teacher_logit_scale=1.0"
)


@composite(
    f"_divergence_and_entropy({_ARGUMENTS}) -> (Tensor, Tensor)",
    bundles=dict(
        LINEAR_BUNDLES,
        teacher=lambda teacher_input, teacher_weight, teacher_bias: Linear(
            teacher_input, teacher_weight, teacher_bias, "teacher_"
        ),
        teacher_rule=lambda teacher_softcap, teacher_logit_scale, temperature: Rule(
            teacher_softcap, teacher_logit_scale, temperature
        ),
    ),
)
def _divergence_and_entropy(
    linear: Linear, rule: Rule, teacher: Linear, teacher_rule: Rule, beta: float, mask: Tensor | None, reduction: str
) -> tuple[Tensor, Tensor]:
    """The second result is the student's entropy summed over the counted tokens, without a gradient."""
    check, input, teacher_input = Checks("linear_divergence"), linear.input, teacher.input
    linear.check(check)
    teacher.check(check, linear.weight.shape[0])
    shape = input.shape[:-1]
    check.same_shape("teacher_input", teacher_input, "input but for its width", (*shape, teacher_input.shape[-1]))
    if mask is not None:
        check.tensor("mask", mask, (torch.bool, *INTEGERS))
        check.same_shape("mask", mask, "input without its last dimension", shape)
    rule.check(check)
    teacher_rule.check(check, teacher.prefix)
    check.that(bool(0 <= beta <= 1), lambda: f"beta must be in [0, 1], got {float(beta)}")
    check.option("reduction", reduction, ("mean", "sum", "none"))

    dtype, teacher_dtype = operand_dtype(input), operand_dtype(teacher_input)
    wide = sum_dtype(dtype)
    head, master = _operands(linear, rule, dtype)
    frozen = Linear(
        teacher_input.detach(), teacher.weight.detach(), None if teacher.bias is None else teacher.bias.detach()
    )
    theirs, _ = frozen.head(teacher_rule, teacher_dtype if sum_dtype(teacher_dtype) == wide else wide)
    # As the labels of a head with one class.
    labels = input.new_zeros(shape, dtype=torch.int64) if mask is None else torch.where(mask.bool(), 0, IGNORED)
    marks = mark_labels(check.op, labels, 1, IGNORED, wide, mean=reduction == "mean", compact=mask is not None)
    if mask is not None:
        head, theirs = (
            head._replace(x=as_rows(head.x, marks), count=marks.count),
            theirs._replace(x=as_rows(theirs.x, marks)),
        )

    kind = "forward" if beta == 0 else "reverse" if beta == 1 else "mixed"
    mix = torch.cat([on_device(beta, head.x), on_device(1 - beta, head.x)]) if kind == "mixed" else None
    wanted = linear.wanted()
    if reduction == "none" and wanted != [True, False, False]:
        wanted = [False] * len(wanted)
    given = _Teacher(theirs.x, theirs.w, theirs.bias, theirs.scale, theirs.cap)
    total, each, entropy, *_ = call(
        "_divergence", *head, *given, mix, kind, marks.weights * marks.share, wanted, master
    )
    return as_tokens(each, marks, mask is not None, shape) if reduction == "none" else total, entropy.sum()


@composite(f"linear_divergence({_ARGUMENTS}) -> Tensor")
def linear_divergence(arguments: tuple[Any, ...]) -> Tensor:
    return ops._divergence_and_entropy(*arguments)[0]
