"""`scaled_grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import RECIPES, Fp8, format_summed_by
from ..._plain import grouped_mm as plain
from ..._runtime.dtypes import FP8_DTYPES
from ..._values.operands import Rows, Weight
from ..common.checks import FLOATS, Checks, check_groups, check_offsets, surely
from ..common.library import call, composite, inner, pin

SCALED_PRODUCT = (
    "Tensor xq, Tensor wq, Tensor x_scale, Tensor w_scale, Tensor offsets, Tensor? bias, str summing,"
    " ScalarType out_dtype"
)
SCALED_BUNDLES: dict[str, Any] = dict(
    rows=lambda xq, x_scale: Rows(xq, scales=x_scale),
    weight=lambda wq, w_scale, bias, summing: Weight(wq, bias, w_scale, format_summed_by(summing)),
)


@inner(
    f"_scaled_mm({SCALED_PRODUCT}) -> Tensor",
    plain=plain.product,
    program=lambda: _kernels.gemm.grouped_mm.product,
    varying=("xq", "x_scale"),
    bundles=SCALED_BUNDLES,
    check_values=lambda xq, offsets: check_offsets("scaled_grouped_mm", offsets, xq.shape[0]),
)
def scaled_product(xq: Tensor, wq: Tensor, out_dtype: torch.dtype) -> Tensor:
    """`summing` is "blockwise", or else "fast" or "promoted" with scales that broadcast over rows and columns."""
    pin(xq.shape[1], *wq.shape)
    return xq.new_empty(xq.shape[0], wq.shape[2], dtype=out_dtype)


def _format_of(check: Checks, xq: Tensor, wq: Tensor, x_scale: Tensor, w_scale: Tensor) -> Fp8:
    """Tells the formats apart by the scales' shapes. Where two give one shape, they mean the same."""
    rows = xq.shape[0]
    shapes = {each: each.scale_shapes(rows, *map(int, wq.shape)) for each in RECIPES.values()}

    def accepted() -> str:
        *others, last = (f"{of_x} and {of_w} ({each.title})" for each, (of_x, of_w) in shapes.items())
        return (
            f"x_scale and w_scale must be float32, shaped {', '.join(others)}, or {last}, "
            f"got {x_scale.dtype} {list(x_scale.shape)} and {w_scale.dtype} {list(w_scale.shape)}; "
            "quantize() makes them"
        )

    check.that(x_scale.dtype == w_scale.dtype == torch.float32 and (x_scale.ndim, w_scale.ndim) == (2, 3), accepted)
    widths = [int(x_scale.shape[1]), *map(int, w_scale.shape)]
    fitting = [each for each, (of_x, of_w) in shapes.items() if widths == [of_x[1], *of_w]]
    check.that(bool(fitting), accepted)
    # Scales that apply after the sum may be one for all rows or one for each, whatever the weight's are.
    if fitting[0].summing == "blockwise" or not surely(x_scale.shape[0] == 1):
        check.that(x_scale.shape[0] == rows, accepted)
    return fitting[0]


@composite(
    "scaled_grouped_mm(Tensor xq, Tensor wq, Tensor x_scale, Tensor w_scale, Tensor offsets, Tensor? bias=None,"
    " ScalarType? out_dtype=None, bool use_fast_accum=False) -> Tensor"
)
def scaled_grouped_mm(
    xq: Tensor,
    wq: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> Tensor:
    check = Checks("scaled_grouped_mm")
    check.tensor("xq", xq, FP8_DTYPES, "R, K")
    check.tensor("wq", wq, FP8_DTYPES, "E, K, N", None, xq.shape[1])
    check.tensor("x_scale", x_scale, None)
    check.tensor("w_scale", w_scale, None)
    check_groups(check, xq, offsets, wq.shape[0])
    check.tensor("bias", bias, FLOATS, "E, N", wq.shape[0], wq.shape[2])
    check.option("out_dtype", out_dtype or torch.bfloat16, FLOATS)
    summing = _format_of(check, xq, wq, x_scale, w_scale).summing
    if summing == "promoted" and use_fast_accum:
        summing = "fast"
    xq, wq, x_scale, w_scale = (tensor.detach() for tensor in (xq, wq, x_scale, w_scale))
    bias = None if bias is None else bias.detach()
    return call("_scaled_mm", xq, wq, x_scale, w_scale, offsets, bias, summing, out_dtype or torch.bfloat16)
