"""One record for each generation of cards. Nothing here imports Triton."""

from ..._runtime.devices import Card
from .hopper import HOPPER
from .record import Architecture

_AMPERE = Architecture("Ampere or Ada", register_stages=1)
_BY_MAJOR_VERSION = {8: _AMPERE, 9: HOPPER, 10: Architecture("Blackwell", warpgroup_products=True, exact_fp8_sums=True)}
_ANY_OTHER = Architecture("a later card")


def architecture_of(card: Card) -> Architecture:
    return _BY_MAJOR_VERSION.get(card.capability // 10, _ANY_OTHER)
