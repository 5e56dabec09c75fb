"""The argument checks that all grouped products share."""

from torch import Tensor

from .checks import INDICES, Checks


def check_groups(check: Checks, x: Tensor, offsets: Tensor, num_experts: int) -> None:
    check.at_least("E, the number of experts,", num_experts, 1)
    check.tensor("offsets", offsets, INDICES, "E", num_experts)
    check.row_limit("R", x.shape[0])
