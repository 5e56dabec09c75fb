"""The part of `select` that knows where a hand-scheduled kernel runs, and wins. It imports no Triton."""

from ..._runtime.devices import Card
from ..._runtime.runner import cdiv
from ..problem import Choice, Problem, Tiles


def hand_scheduled(problem: Problem, card: Card) -> Choice | str:
    """The choice, or else what stands in its way. That is empty if there is no such kernel for the problem."""
    if card.capability != 90 or problem.kind != "product" or problem.summing != "blockwise":
        return ""
    if card.no_gluon:
        return card.no_gluon
    if not (problem.aligned_rows and problem.other_order == "nk" and problem.depth) or problem.out_width == 8:
        return "TMA cannot read the operands"
    if problem.cols <= 128 or cdiv(problem.cols, 256) * 256 > 1.2 * cdiv(problem.cols, 128) * 128:
        return "a tile 256 wide would be wasted"
    if problem.group_rows <= 32 or cdiv(problem.rows, 128) * cdiv(problem.cols, 256) < card.sms:
        return "there are too few rows"
    reason = "two warpgroups take turns to multiply and to scale"
    return Choice("block_mm", Tiles(128, 256, 128, 4, 4), reason, hand_scheduled=True)
