"""What `select` is asked, and what it answers."""

from typing import NamedTuple

from .._runtime.runner import cdiv


class Problem(NamedTuple):
    """`groups` products of `[rows of a group, K] @ [K, cols]`, or their weight gradients `[K, cols]`."""

    kind: str  # the job, such as "product", "up_projection" or "wgrad"
    groups: int
    rows: int  # in all groups together; a typical value if it varies
    K: int
    cols: int
    width: int  # the bytes of an operand's element
    out_width: int
    # Whether TMA could read the rows, and in which order it can read the other operand: "nk", "kn", or None.
    aligned_rows: bool = False
    other_order: str | None = None
    # Which operand, "left" or "right", holds tokens that the loads gather.
    gathered: str | None = None
    # "fast" (as the tensor cores sum), "promoted" (fp8 steps are added in fp32) or "blockwise" (and scaled first).
    summing: str = "fast"
    # The activation's layout, if the epilogue has one.
    layout: str | None = None
    # Whether the epilogue reads a vector along the columns.
    vectors: bool = False
    # Whether the epilogue has work that no warp-specialised kernel does, such as pointwise ops that Inductor adds.
    fused: bool = False
    # The rank of an adapter whose product joins the reduction, and whether it can be loaded as the weight is.
    rank: int = 0
    adapter_alike: bool = False
    # A quantised weight's format, and its order if the main loop decodes it. Otherwise the kernel reads a dense copy.
    encoding: str | None = None
    decodes: str | None = None
    # Its order, if TMA can read its bytes.
    packed_order: str | None = None
    # Whether a row's bits may not depend on the number of rows, even at a price.
    invariant: bool = False
    # Whether the epilogue's sums along a row are results for that row alone.
    sums_rows: bool = False

    @property
    def group_rows(self) -> int:
        return cdiv(self.rows, self.groups)

    @property
    def is_wgrad(self) -> bool:
        return self.kind in ("wgrad", "scaled_wgrad")

    @property
    def tma(self) -> bool:
        return self.aligned_rows and self.other_order is not None and not self.gathered


class Tiles(NamedTuple):
    rows: int
    cols: int
    K: int
    warps: int
    stages: int
    # Programs that share an SM, so that one's epilogue overlaps another's main loop.
    residents: int = 1
    # Whether Triton fuses the tile loop with the main loop, which starts the next tile's loads before the epilogue.
    flatten: bool = False
    # With more than one, CTAs outnumber those that run at once, so that the card evens out their ends.
    waves: int = 1
    # The neighbouring quantised weights that each thread decodes. With 0 it takes pairs, as the tensor cores do.
    run: int = 0
    # Whether a step that reads half a line of each row fetches the next step's half into L2 too.
    whole_lines: bool = False
    # Of a warp-specialised kernel: whether its CTAs form clusters of two, and whether a warpgroup decodes the weight.
    cluster: bool = False
    decoder: bool = False


class Choice(NamedTuple):
    kernel: str
    tiles: Tiles
    reason: str
    # What autotuning may try instead. All have the height of `tiles`.
    variants: tuple[Tiles, ...] = ()
    # How much slower gathering in the loads is than reading permuted rows, in columns of a product.
    gather_cost: int = 0
    # Whether the kernel is one of the architecture's own.
    warp_specialized: bool = False
