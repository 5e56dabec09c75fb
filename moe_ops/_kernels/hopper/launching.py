"""Launches the hand-scheduled kernels, on the arguments of the Triton kernels that they stand in for."""

from collections.abc import Sequence
from typing import Any

from ..._runtime.runner import Config, Runner
from ..gemm.loading import Product
from ..gemm.wgrad import Gradient
from ..problem import Choice, Tiles
from .block_mm import block_mm
from .epilogues import hopper_down_backward_kernel, hopper_up_projection_kernel
from .loader import Sources
from .pipeline import Schedule
from .stores import hopper_product_kernel, hopper_wgrad_kernel

_ACTIVATING = "num_slots", "clamp", "A"
# Each kernel, and the arguments that it takes as they are.
_PRODUCTS = {
    "hopper_product": (hopper_product_kernel, ("out", "num_rows")),
    "hopper_up_projection": (hopper_up_projection_kernel, ("weights", "hidden", "out", "num_rows", *_ACTIVATING)),
    "hopper_down_backward": (hopper_down_backward_kernel, ("hidden", "weights", "out", *_ACTIVATING)),
}


def _piece(tiles: Tiles, out: Any) -> int:
    """The columns of a multiplier's sums that fit the shared memory which the stages leave."""
    return (512 if tiles.stages == 3 else 256) // out.element_size()


def launch_product(
    run: Runner, choice: Choice, arguments: dict[str, Any], product: Product, order: str | None, updates: Sequence[str]
) -> None:
    """`order` is the weight's. `product.W_LOAD` does not tell it where the Triton kernel would use pointers."""
    if choice.kernel == "block_mm":
        return block_mm(run, choice.tiles, arguments, product)
    (kernel, names), x, w = _PRODUCTS[choice.kernel], arguments["x"], arguments["w"]
    hands_over, dense_depth = kernel is not hopper_product_kernel, order == "nk"
    assert dense_depth or not product.PAIRED, "the halves of a paired tile are rows of the stored weight"
    schedule = Schedule(
        E=product.E,
        K=product.K,
        N=product.N,
        WGRAD=False,
        TOP_K=0 if x.slot_of_row is None else product.TOP_K,
        DENSE_DEPTH=dense_depth,
        PAIRED=product.PAIRED,
        HANDS_OVER=hands_over,
        PIECE=0 if hands_over else _piece(choice.tiles, arguments["out"]),
        TRANSPOSED=False,
        STAGES=choice.tiles.stages,
        RANK=product.RANK,
        SPLIT=w.gate is not None,
    )
    right_stride = w.strides[2 if dense_depth else 1]
    sources = Sources(x.data, x.strides[0], x.slot_of_row, w.data, w.strides[0], right_stride, arguments["table"])
    sources = sources._replace(projected=x.adapter, factor=w.adapter, gate=w.gate)
    given = {name: arguments[name] for name in names}
    given.update(sources=sources, left_rows=arguments["x_rows"], bias=w.bias)
    run.launch(kernel, given, [Config(run.card.sms, dict(S=schedule))], updates=updates)


def launch_wgrad(run: Runner, choice: Choice, arguments: dict[str, Any], gradient: Gradient) -> None:
    """Only the tile's short side can be gathered, so tokens on the right make it the transposed product."""
    transposed, out = arguments["right"].slot_of_row is not None, arguments["out"].target
    near, far = ("right", "left") if transposed else ("left", "right")
    left, right = arguments[near], arguments[far]
    schedule = Schedule(
        E=gradient.E,
        K=left.data.shape[1],
        N=right.data.shape[1],
        WGRAD=True,
        TOP_K=0 if left.slot_of_row is None else gradient.TOP_K,
        DENSE_DEPTH=False,
        PAIRED=False,
        HANDS_OVER=False,
        PIECE=_piece(choice.tiles, out),
        TRANSPOSED=transposed,
        STAGES=choice.tiles.stages,
    )
    sources = Sources(left.data, left.strides[0], left.slot_of_row, right.data, 0, right.strides[0], arguments["queue"])
    given = dict(sources=sources, left_rows=arguments[f"{near}_rows"], out=out)
    run.launch(hopper_wgrad_kernel, given, [Config(run.card.sms, dict(S=schedule))], updates=("sources_work",))
