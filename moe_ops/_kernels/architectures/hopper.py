"""Hopper, and where each of its warp-specialised kernels runs and wins."""

from ..._runtime.devices import Card
from ..._runtime.runner import cdiv
from ..problem import Choice, Problem, Tiles
from .record import Architecture

# For each job: the stages, and why its kernel is the faster one.
_JOBS = {
    "product": (4, "a warpgroup of its own loads ahead"),
    "up_projection": (3, "the activation runs beside the next tile's product"),
    "down_backward": (3, "the activation's gradient runs beside the next tile's product"),
    "wgrad": (4, "a warpgroup of its own gathers the tokens"),
    "logit_stats": (4, "a warpgroup of its own loads ahead"),
    "split_product": (4, "a warpgroup of its own loads ahead"),
}
# From so many rows in a group, most tiles have a neighbour with which to share their loads.
_CLUSTER_ROWS = 256
# With fewer rows in a group, Triton's small tiles decode faster. With more, a scratch buffer costs less than decoding
# for each tile of rows.
_DECODER_ROWS = range(24, 641)


def _tile_sides(problem: Problem) -> tuple[int, int]:
    """The sizes of the result along a tile's short side and along its long one."""
    if problem.kind == "split_product":
        return problem.rows * cdiv(problem.K, 512), problem.cols
    if not problem.is_wgrad:
        return max(problem.rows, 128 * problem.groups), problem.cols
    short, long = (problem.cols, problem.K) if problem.gathered == "right" else (problem.K, problem.cols)
    return problem.groups * cdiv(short, 128) * 128, long


def _obstacle(problem: Problem, card: Card) -> str:
    if card.no_gluon:
        return card.no_gluon
    if not (problem.aligned_rows and problem.other_order and problem.K):
        return "TMA cannot read the operands"
    if problem.rank and not problem.adapter_alike:
        return "its adapter cannot be loaded as its weight is"
    height, width = _tile_sides(problem)
    if width <= 128 or cdiv(width, 256) * 256 > 1.2 * cdiv(width, 128) * 128:
        return "a tile 256 wide would be wasted"
    if width >= 256 << 16 or (problem.is_wgrad and height // problem.groups >= 128 << 15):
        return "a tile's place does not fit its 32 bits"
    few_rows = not problem.is_wgrad and problem.group_rows <= 32 and not problem.decodes
    if few_rows or cdiv(height, 128) * cdiv(width, 256) < card.sms:
        return "there are too few rows"
    return ""


def _obstacle_in_16_bits(problem: Problem) -> str:
    if problem.fused:
        return "more work joins its epilogue"
    if problem.kind == "down_backward" and problem.out_width > 2:
        return "its sums would reach the epilogue in fp16, which they may exceed"
    gated = problem.kind == "up_projection" and problem.layout != "ungated"
    if problem.K % 8 or problem.cols % (16 if gated else 1 if problem.kind == "logit_stats" else 8):
        return "its widths are not multiples of 16 bytes"
    if problem.kind == "up_projection" and problem.layout == "halves" and problem.other_order != "nk":
        return "gate and up are not rows of the stored weight"
    return ""


def _has_clusters(problem: Problem, card: Card) -> bool:
    if problem.is_wgrad:
        height, width = _tile_sides(problem)
        row_tiles = height // (128 * problem.groups)
        # The CTAs of a cluster share an expert, so an odd number of tiles wastes one.
        if row_tiles == 1 or (row_tiles * cdiv(width, 256)) in range(1, 32, 2):
            return False
    if problem.kind == "down_backward" and problem.K <= 2048:
        return False  # the epilogue sets the pace, and each CTA would wait for its peer's too
    return card.sms > 1 and problem.group_rows >= _CLUSTER_ROWS


def _with_decoder(problem: Problem, card: Card) -> Choice | str:
    if problem.group_rows not in _DECODER_ROWS:
        return "its groups do not suit a decoder"
    dense = problem._replace(other_order=problem.packed_order, decodes=problem.packed_order, fused=False)
    tiles = Tiles(128, 256, 64, 4, 3, decoder=True)
    choice = Choice(f"hopper_{problem.kind}", tiles, "a warpgroup of its own decodes the weight", warp_specialized=True)
    return _obstacle(dense, card) or _obstacle_in_16_bits(dense) or choice


def _obstacle_in_fp8(problem: Problem) -> str:
    if problem.other_order != "nk":
        return "its reduction is not dense"
    if problem.cols * problem.out_width % 16 or not (problem.is_wgrad or problem.K % 16 == 0):
        return "its widths are not multiples of 16 bytes"
    if problem.invariant and problem.rank > 64:
        return "it would add a wide adapter in another order"
    if problem.layout is None:
        return ""
    if problem.out_width > 2:
        return "its epilogue reads 16-bit sums"
    if problem.kind == "up_projection" and problem.layout == "halves" and problem.summing == "blockwise":
        return "a scale block holds columns of both gate and up" if problem.cols % 256 else ""
    return _obstacle_in_16_bits(problem)


def _in_fp8(problem: Problem, card: Card) -> Choice | str:
    if problem.summing == "fast" or (problem.is_wgrad and problem.summing == "blockwise"):
        return ""
    job = "wgrad" if problem.is_wgrad else problem.kind
    tiles = Tiles(128, 256, 128, 4, _JOBS[job][0], cluster=_has_clusters(problem, card))
    choice = Choice(
        f"hopper_{job}", tiles, "two warpgroups take turns to multiply and to add in fp32", warp_specialized=True
    )
    return _obstacle(problem, card) or _obstacle_in_fp8(problem) or choice


def _rules(problem: Problem, card: Card) -> Choice | str:
    if problem.out_width == 8:
        return ""
    if problem.width == 1:
        return _in_fp8(problem, card)
    if problem.width != 2 or problem.kind not in _JOBS:
        return ""
    if problem.encoding:
        decoding = _with_decoder(problem, card)
        if isinstance(decoding, Choice) or problem.decodes:  # otherwise a dense kernel reads the scratch buffer
            return decoding
    stages, reason = _JOBS[problem.kind]
    tiles = Tiles(128, 256, 64, 4, stages, cluster=_has_clusters(problem, card))
    choice = Choice(f"hopper_{problem.kind}", tiles, reason, warp_specialized=True)
    return _obstacle(problem, card) or _obstacle_in_16_bits(problem) or choice


HOPPER = Architecture(
    "Hopper",
    wide_tiles=True,
    warpgroup_products=True,
    fuses_down_backward=True,
    whole_lines=True,
    streaming_rows=32,
    rules=_rules,
    launcher_module="moe_ops._kernels.hopper.launching",
)
