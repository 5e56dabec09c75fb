"""The activation's backward pass as a launch of its own."""

import triton
import triton.language as tl
from torch import Tensor

from ..._plain.activations import Activation
from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.activation import Clamp, Gradients, Patch, activation_arguments, differentiate, load_gate_and_up
from ..common.tiles import Slots, row_probs, sum_type


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def activation_backward_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,
    weights: Slots,
    out: Gradients,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    clamp: Clamp,
    I: tl.constexpr,
    A: tl.constexpr,
    SUM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    weight = row_probs(weights, index, num_rows, num_slots, SUM)
    rows = index[:, None]
    live = rows < num_rows
    dots = tl.zeros((BM, BN), SUM)
    for col in range(0, I, BN):
        cols, patch = (col + tl.arange(0, BN))[None, :], Patch(rows, live, col)
        if grad is None:
            upstream = tl.zeros((BM, BN), SUM)
        else:
            upstream = tl.load(grad + rows * I + cols, live & (cols < I), other=0.0).to(SUM)
        dots += differentiate(upstream, load_gate_and_up(hidden, patch, I, BN, A), weight, out, patch, clamp, I, A)
    if out.terms is not None:
        tl.store(out.terms + index, tl.sum(dots, 1), index < num_rows)


def new_gradients(run: Runner, hidden: Tensor, curve: Activation, wanted: Gradients, terms: int = 1) -> Gradients:
    """The tensors whose flag in `wanted` is set."""
    make, (num_rows, cols) = run.zeros if run.is_empty(hidden) else run.empty, hidden.shape
    return Gradients(
        d_hidden=make((num_rows, cols // 2 if wanted.d_up else cols), hidden.dtype) if wanted.d_hidden else None,
        weighted=make((num_rows, cols // curve.inputs), hidden.dtype) if wanted.weighted else None,
        terms=make((num_rows, terms), sum_dtype(hidden.dtype)) if wanted.terms else None,
        d_up=make((num_rows, cols // 2), hidden.dtype) if wanted.d_up else None,
    )


def differentiate_rows(
    run: Runner,
    hidden: Tensor,
    grad: Tensor | None,
    weights: Slots,
    num_slots: int,
    curve: Activation,
    wanted: Gradients,
) -> Gradients:
    num_rows, width = hidden.shape[0], hidden.shape[1] // curve.inputs
    out = new_gradients(run, hidden, curve, wanted)
    if not run.is_empty(hidden):
        arguments = dict(
            activation_arguments(run, curve, hidden.dtype),
            grad=run.dense(grad),
            hidden=run.contiguous(hidden),
            weights=weights,
            out=out,
            num_rows=num_rows,
            num_slots=num_slots,
            I=width,
            SUM=sum_type(hidden.dtype),
        )
        cols = block_for(width, 256 if width % 1024 else 1024)
        rows = 1024 // cols
        run.launch(activation_backward_kernel, arguments, [Config(cdiv(num_rows, rows), dict(BM=rows, BN=cols))])
    return out


def activation_backward(
    run: Runner,
    hidden: Tensor,
    grad: Tensor | None,
    slot_of_row: Tensor | None,
    probs: Tensor | None,
    num_slots: int,
    curve: Activation,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """An unwanted result has no rows."""
    weights = Slots(run.dense(probs), run.dense(slot_of_row))
    made = differentiate_rows(run, hidden, grad, weights, num_slots, curve, Gradients(*wanted))
    kinds = (
        (hidden.shape[1], hidden.dtype),
        (hidden.shape[1] // curve.inputs, hidden.dtype),
        (1, sum_dtype(hidden.dtype)),
    )
    return tuple(
        run.empty((0, cols), dtype) if each is None else each for each, (cols, dtype) in zip(made, kinds, strict=False)
    )
