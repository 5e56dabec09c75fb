"""Weights that are stored as they are multiplied, and the interface that every format extends."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._runtime.dtypes import sum_dtype

if TYPE_CHECKING:
    import triton.language as tl

    from .._kernels.gemm.loading import Operands, Tile, load_weights


class Format:
    """A format's shapes, its plain decoding, and its part in the main loop of the products.

    That part is up to three static methods in Triton's language. They are compiled when a kernel first needs them,
    with the names in `_kernels/gemm/loading.py` in scope.
    """

    name = "dense"
    # How products sum unless the caller says otherwise: see `Problem.summing`.
    summing = "fast"

    def decode(self, data: Tensor, scales: Tensor | None) -> Tensor:
        """One expert's `[K, N]` matrix, in the dtype of sums."""
        return data.to(sum_dtype(data.dtype))

    def decode_rows(self, data: Tensor, scales: Tensor | None) -> Tensor:
        """The `[R, K]` rows that multiply it."""
        return data.to(sum_dtype(data.dtype))

    @staticmethod
    def decode_tile(operands: Operands, tile: Tile, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
        """The `[BK, BN]` tile from `k` on, as the tensor cores take it, with zeros outside the weight."""
        return load_weights(operands, tile, k, P)

    # `(operands, tile, step, P)` to the scales of the rows, `[BM]`, and of the weight, for one step's product.
    step_scales: Any = None
    # `(total, operands, tile, P)` to the finished sums.
    rescale: Any = None


DENSE = Format()
