"""A router's settings."""

from typing import NamedTuple

SCORES = ("softmax", "sigmoid", "sqrtsoftplus")


class Rule(NamedTuple):
    """How a router chooses, and the weights of its auxiliary losses."""

    k: int
    score: str
    renormalize: bool
    scale: float
    num_groups: int = 1
    top_groups: int = 1
    balance_loss: float = 0.0
    z_loss: float = 0.0

    @property
    def has_loss(self) -> bool:
        return bool(self.balance_loss or self.z_loss)

    @property
    def for_backward(self) -> tuple[int, str, bool, float, float, float]:
        """All but the groups, which only limit the choice."""
        return self.k, self.score, self.renormalize, self.scale, self.balance_loss, self.z_loss
