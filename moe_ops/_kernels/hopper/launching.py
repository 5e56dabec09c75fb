"""Launches the warp-specialised kernels, on the arguments of the Triton kernels that they stand in for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..._runtime.runner import Config, Runner
from ..gemm.loading import Product
from ..gemm.wgrad import Gradient
from ..problem import Choice, Tiles
from .epilogues import hopper_down_backward_kernel, hopper_up_projection_kernel
from .logits import hopper_logit_stats_kernel
from .pipeline import Schedule
from .producer import Sources
from .stores import hopper_product_kernel, hopper_split_product_kernel, hopper_wgrad_kernel


class _Kernel(NamedTuple):
    function: Any
    # The argument that its consumers store into, or `None` if it applies an activation.
    target: str | None
    # The other arguments that it takes as they are.
    others: tuple[str, ...]
    # Its `Sources.work` among the arguments, and its `Schedule.PARTIAL`.
    walk: Callable[[dict[str, Any]], tuple[Any, int]] = lambda given: (given["table"], 0)


_WORDS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_ACTIVATING = "hidden", "weights", "out", "num_slots", "extras", "A"
_PRODUCTS = {
    "hopper_product": _Kernel(hopper_product_kernel, "out", ("num_rows",)),
    "hopper_split_product": _Kernel(
        hopper_split_product_kernel, "parts", (), lambda given: (given["count"], given["ROOM"])
    ),
    "hopper_logit_stats": _Kernel(
        hopper_logit_stats_kernel, "exps", ("head", "partials", "L"), lambda given: (given["head"].live, 1)
    ),
    "hopper_up_projection": _Kernel(hopper_up_projection_kernel, None, ("num_rows", *_ACTIVATING)),
    "hopper_down_backward": _Kernel(hopper_down_backward_kernel, None, _ACTIVATING),
}


def _piece(tiles: Tiles, out: Any) -> int:
    """The columns of a consumer's sums that fit the shared memory which the stages leave."""
    return (512 if tiles.stages == 3 else 256) // out.element_size()


def _ctas(run: Runner, tiles: Tiles) -> int:
    return run.card.sms // 2 * 2 if tiles.cluster else run.card.sms


def _sources(arguments: dict[str, Any], work: Any, schedule: Schedule) -> Sources:
    x, w, per_word = arguments["x"], arguments["w"], 2 if schedule.FP8 else 1
    return Sources(
        left=x.data,
        left_stride=x.strides[0] // per_word,
        slot_of_row=x.slot_of_row,
        right=w.data,
        expert_stride=None if schedule.DECODES else w.strides[0] // per_word,
        right_stride=None if schedule.DECODES else w.strides[2 if schedule.K_MAJOR else 1] // per_word,
        work=work,
        tickets=arguments["tickets"],
        projected=x.adapter,
        factor=w.adapter,
        gate=w.gate,
        scales=w.scales,
        row_scales=w.row_scales,
        zero_points=w.zero_points,
        left_scales=x.scales,
        left_scale_stride=x.scale_strides[0] if schedule.FP8 else None,
        left_scale_step=x.scale_strides[1] if schedule.FP8 else None,
    )


def launch_product(
    run: Runner,
    choice: Choice,
    arguments: dict[str, Any],
    product: Product,
    order: str | None,
    dtype: torch.dtype,
    updates: Sequence[str],
) -> None:
    """`order` is the weight's. `product.W_LOAD` does not tell it where the Triton kernel would use pointers.

    `dtype` is that of the rows, before any quantisation.
    """
    (kernel, target, others, walk), tiles = _PRODUCTS[choice.kernel], choice.tiles
    (work, room), x, w = walk(arguments), arguments["x"], arguments["w"]
    assert order == "nk" or not product.PAIRED, "the halves of a paired tile are rows of the stored weight"
    schedule = Schedule(
        E=product.E,
        K=product.K,
        N=product.N,
        WORD=_WORDS.get(dtype, tl.bfloat16),
        TOP_K=0 if x.slot_of_row is None else product.TOP_K,
        K_MAJOR=order == "nk",
        PAIRED=product.PAIRED,
        EPILOGUE_GROUP=target is None and not tiles.decoder and x.scales is None,
        PIECE=0 if target is None else _piece(tiles, arguments[target]),
        STAGES=tiles.stages,
        RANK=product.RANK,
        SPLIT=w.gate is not None,
        CLUSTER=tiles.cluster,
        DECODES=tiles.decoder,
        PARTIAL=room,
    )
    if x.scales is not None:
        schedule = schedule._replace(
            K=product.K // 2,
            FP8=True,
            BLOCKWISE=product.STEP_SCALES is not None,
            SCALE_STRIDES=(0, *map(int, w.scale_strides)),
            FACTOR_K_MAJOR=product.ADAPTER_ORDER == "nk",
        )
    given = {name: arguments[name] for name in (target, *others) if name is not None}
    given.update(sources=_sources(arguments, work, schedule), left_rows=arguments["x_rows"], bias=w.bias)
    config = Config(_ctas(run, tiles), dict(Q=product.CODING, S=schedule))
    run.launch(kernel, given, [config], updates=(*updates, "sources_tickets"))


def launch_wgrad(run: Runner, choice: Choice, arguments: dict[str, Any], gradient: Gradient) -> None:
    """Only the tile's short side can be gathered, so tokens on the right make it the transposed product."""
    transposed, out = arguments["right"].slot_of_row is not None, arguments["out"].target
    near, far = ("right", "left") if transposed else ("left", "right")
    left, right = arguments[near], arguments[far]
    schedule = Schedule(
        E=gradient.E,
        K=left.data.shape[1],
        N=right.data.shape[1],
        WORD=_WORDS[left.data.dtype],
        WGRAD=True,
        TOP_K=0 if left.slot_of_row is None else gradient.TOP_K,
        PIECE=_piece(choice.tiles, out),
        TRANSPOSED=transposed,
        STAGES=choice.tiles.stages,
        CLUSTER=choice.tiles.cluster,
        ADDS=gradient.STORE == "add",
    )
    lists = arguments["queue"], arguments["tickets"]
    sources = Sources(left.data, left.strides[0], left.slot_of_row, right.data, 0, right.strides[0], *lists)
    given = dict(sources=sources, left_rows=arguments[f"{near}_rows"], out=out)
    config = Config(_ctas(run, choice.tiles), dict(S=schedule))
    run.launch(hopper_wgrad_kernel, given, [config], updates=("sources_tickets", "out"))


def launch_fp8_wgrad(run: Runner, choice: Choice, arguments: dict[str, Any]) -> None:
    (left, left_scales, of_left), (right, right_scales, of_right) = arguments["left"], arguments["right"]
    tiles, out, length = choice.tiles, arguments["out"].target, left.shape[1] // 2
    schedule = Schedule(
        E=out.shape[0],
        K=out.shape[1],
        N=out.shape[2],
        STAGES=tiles.stages,
        WORD=tl.bfloat16,
        WGRAD=True,
        PIECE=_piece(tiles, out),
        CLUSTER=tiles.cluster,
        FP8=True,
        SCALE_STRIDES=(int(of_left[0]), int(of_right[0]), 0, int(of_right[1])),
    )
    sources = Sources(left, length, None, right, None, length, arguments["queue"], arguments["tickets"])
    sources = sources._replace(scales=right_scales, left_scales=left_scales, left_scale_stride=of_left[1])
    given, config = dict(sources=sources, left_rows=length, out=out), Config(_ctas(run, tiles), dict(S=schedule))
    run.launch(hopper_wgrad_kernel, given, [config], updates=("sources_tickets",))
