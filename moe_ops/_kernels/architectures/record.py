"""What `select` and the programs need to know of a generation of cards."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._runtime.devices import Card
from ..problem import Choice, Problem


class Architecture(NamedTuple):
    """The defaults are cautious, and suit any card from sm_80 on."""

    name: str
    # Whether the registers and the shared memory hold a 128 x 256 tile with its epilogue.
    wide_tiles: bool = False
    # Whether four warps can multiply 64 rows together, which Triton then prefers to each warp's own product.
    warpgroup_products: bool = False
    # The pipeline stages that live in registers, and so take no shared memory.
    register_stages: int = 0
    # Whether the fp8 product sums in fp32. If not, the kernels add its results up themselves.
    exact_fp8_sums: bool = False
    # Whether the activation's gradient is faster in the down product's epilogue than as a launch of its own.
    fuses_down_backward: bool = False
    # Whether 4-bit weights load faster with `Tiles.whole_lines`.
    whole_lines: bool = False
    # The tallest tile in which two warps decode a quantised weight faster than four.
    streaming_rows: int = 16
    # Chooses one of its own kernels, or says what stands in the way. That is empty if it has none for the problem.
    rules: Callable[[Problem, Card], Choice | str] | None = None
    # The module that launches those kernels. It imports the kernels that they stand in for, so it loads at first use.
    launcher_module: str = ""

    @property
    def launcher(self) -> Any:
        return importlib.import_module(self.launcher_module)
