"""The activation's backward pass as a launch of its own."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.activations import Activation
from ..common.activation import load_gate_and_up
from ..common.epilogue import Epilogue, Gradients, differentiating, store_gradients
from ..common.tiles import Slots, load_patch, patch_at, row_probs, store_patch, sum_type


@triton.jit
def differentiate(
    upstream: tl.tensor,
    inputs: tl.tuple,
    weight: tl.tensor,
    out: Gradients,
    place: tl.tuple,
    extras: tl.tuple,
    I: tl.constexpr,
    A: tl.constexpr,
) -> tl.tensor:
    """Runs the epilogue on a tile of the activation's gradient, stores what it makes, and returns its terms.

    `inputs` come from `load_gate_and_up`, and `place` holds the rows and the column that that was given.
    """
    BN: tl.constexpr = upstream.shape[1]
    rows, col = place
    patch = patch_at(rows, col, BN)
    found = A.APPLY(upstream, inputs[0].to(upstream.dtype), inputs[1].to(upstream.dtype), weight, patch, extras, A)
    store_gradients(out, found, patch, I, A, "")
    if out.d_hidden is not None and A.layout == "interleaved":
        pairs = tl.interleave(found.of_gate, found.of_up)
        store_patch(out.d_hidden, pairs, patch_at(rows, 2 * col, 2 * BN), 2 * I, 2 * I, "")
    return found.terms


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def activation_backward_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,
    weights: Slots,
    out: Gradients,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    extras: tl.tuple,
    I: tl.constexpr,
    A: tl.constexpr,
    SUM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    weight = row_probs(weights, index, num_rows, num_slots, SUM)
    rows = index[:, None], (index < num_rows)[:, None]
    dots = tl.zeros((BM, BN), SUM)
    for col in range(0, I, BN):
        if grad is None:
            upstream = tl.zeros((BM, BN), SUM)
        else:
            upstream = load_patch(grad, patch_at(rows, col, BN), I, I, "").to(SUM)
        inputs = load_gate_and_up(hidden, rows, col, I, BN, A)
        dots += differentiate(upstream, inputs, weight, out, (rows, col), extras, I, A)
    if out.terms is not None:
        tl.store(out.terms + index, tl.sum(dots, 1), index < num_rows)


def new_gradients(run: Runner, hidden: Tensor, epilogue: Epilogue, wanted: Gradients, terms: int = 1) -> Gradients:
    """The tensors whose flag in `wanted` is set."""
    make, (num_rows, cols) = run.zeros if run.is_empty(hidden) else run.empty, hidden.shape
    width, dtype = cols // epilogue.inputs, epilogue.dtype
    return Gradients(
        d_hidden=make((num_rows, cols // 2 if wanted.d_up else cols), dtype) if wanted.d_hidden else None,
        weighted=make((num_rows, width), hidden.dtype) if wanted.weighted else None,
        terms=make((num_rows, terms), sum_dtype(hidden.dtype)) if wanted.terms else None,
        d_up=make((num_rows, cols // 2), dtype) if wanted.d_up else None,
    )


def differentiate_rows(
    run: Runner,
    hidden: Tensor,
    grad: Tensor | None,
    weights: Slots,
    num_slots: int,
    epilogue: Epilogue,
    wanted: Gradients,
) -> Gradients:
    num_rows, width = hidden.shape[0], hidden.shape[1] // epilogue.inputs
    out = new_gradients(run, hidden, epilogue, wanted)
    if not run.is_empty(hidden):
        arguments = dict(
            epilogue.arguments(),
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
    curve: Activation,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """An unwanted result has no rows."""
    weights, epilogue = Slots(None, None), differentiating(run, curve, hidden.dtype)
    made = differentiate_rows(run, hidden, grad, weights, 0, epilogue, Gradients(*wanted))
    kinds = (
        (hidden.shape[1], hidden.dtype),
        (hidden.shape[1] // curve.inputs, hidden.dtype),
        (1, sum_dtype(hidden.dtype)),
    )
    return tuple(
        run.empty((0, cols), dtype) if each is None else each for each, (cols, dtype) in zip(made, kinds, strict=False)
    )
