"""The choice of every product's kernel and tiles, as a pure function of the problem and the card."""

from collections.abc import Callable, Sequence

from .._formats.quantized import FORMATS
from .._runtime.devices import Card
from .._runtime.runner import Runner, block_for, cdiv
from .architectures import architecture_of
from .problem import Choice, Problem, Tiles

# Up to so many rows in a group, reading the weights is all the work.
_FEW_ROWS = 32
# A permuted copy costs about as much as gathering for so many columns.
_PERMUTE_COST = 2048
# A share of so many steps takes about a hundred times as long as starting its CTA.
_SHARE_STEPS = 400
# See `sums_in_fp8`.
_FP8_WGRAD_WIDTH = 1500
# Up to so many tokens and slots, a forward pass finds each expert's rows without sorting.
FEW_TOKENS, FEW_SLOTS = 16, 256
# Above so many rows in a group, decoding a quantised weight once costs less than decoding it for each tile of rows.
_DECODING_ROWS = 256
# The most that is decoded at a time, unless one expert is larger. Each further window ends on a partly idle card.
_SCRATCH_BYTES = 384 << 20


def _is_roomy(card: Card) -> bool:
    return card.shared_memory >= 200 * 1024


def _has_wide_tiles(card: Card) -> bool:
    return architecture_of(card).wide_tiles and _is_roomy(card)


def _fit(card: Card, tiles: Tiles, width: int) -> Tiles:
    """Drop pipeline stages until the operands fit beside half an output tile."""
    stage = (tiles.rows + tiles.cols) * tiles.K * width
    room = card.shared_memory // tiles.residents - tiles.rows * tiles.cols * max(1, width // 2) - 2048
    return tiles._replace(stages=max(1, min(tiles.stages, room // stage + architecture_of(card).register_stages)))


def _narrowed(cols: int, width: int) -> int:
    """A tile width of at most `cols` that wastes little of the last tile."""
    cols = block_for(width, cols, 32)
    return cols // 2 if cols == 256 and cdiv(width, 256) * 256 > 1.2 * cdiv(width, 128) * 128 else cols


def _with_variants(card: Card, tiles: Tiles, width: int) -> list[Tiles]:
    choices = [
        tiles,
        tiles._replace(stages=max(2, tiles.stages - 1)),
        tiles._replace(cols=max(32, tiles.cols // 2), stages=tiles.stages + 1),
        tiles._replace(K=max(32, tiles.K // 2), stages=tiles.stages + 2),
        tiles._replace(flatten=False),
    ]
    return list(dict.fromkeys(_fit(card, choice, width) for choice in choices))


def _for_promotion(tiles: Tiles) -> Tiles:
    """Each step sums 128 terms, a scale block's, and its product needs registers beside the total's."""
    return tiles._replace(cols=min(tiles.cols, 128), K=128, flatten=False)


def summing_on(card: Card, summing: str) -> str:
    """Nothing needs promoting where fp8 sums are exact, or where fp8 is multiplied as fp16 for want of a product."""
    return "fast" if summing == "promoted" and (architecture_of(card).exact_fp8_sums or not card.fp8) else summing


def _triton_product(kernel: str, problem: Problem, card: Card) -> Choice:
    group_rows, cols = problem.group_rows, problem.cols
    # An fp64 result needs the small tiles that wide operands get.
    width = max(problem.width, 4) if problem.out_width == 8 else problem.width
    if width > 2:
        tiles = Tiles(block_for(group_rows, 64, 16), _narrowed(64, cols), 128 // width, 4, 3, residents=2)
        reason = "fp32 and fp64 take small tiles"
    elif group_rows <= _FEW_ROWS:
        # A warp's own fp8 product sums differently from a warpgroup's.
        rows = 16 if group_rows <= 8 and not (problem.invariant and width == 1) else 64
        tiles = Tiles(rows, _narrowed(64, cols), 256 // width, 4, 4, residents=2 if _is_roomy(card) else 1)
        if width == 2 and problem.groups > 1 and _has_wide_tiles(card):
            tiles = tiles._replace(stages=4 if rows == 16 else 3, waves=16)
        reason = "reading the weights is all the work, so many small CTAs keep loads in flight"
    elif _has_wide_tiles(card):
        tiles = Tiles(128, _narrowed(256, cols), 128 // width, 8, 4, flatten=problem.tma)
        reason = "the card holds wide tiles"
    else:
        tiles = Tiles(128, _narrowed(128, cols), 128 // width, 8, 3)
        reason = "the card's shared memory holds no wider tiles"
    if problem.summing != "fast":
        # Where that halves a step, as many bytes must stay in flight.
        tiles = tiles._replace(stages=tiles.stages * tiles.K // 128) if problem.summing == "promoted" else tiles
        tiles, variants = _fit(card, _for_promotion(tiles), width), []
        reason += ", but each step is added in fp32"
    else:
        K = block_for(problem.K, tiles.K, 32 if width == 1 else 16)
        tiles, *variants = _with_variants(card, tiles._replace(K=K), width)
    return Choice(kernel, tiles, reason, tuple(variants), gather_cost=cols if group_rows > _FEW_ROWS else 0)


def _product(problem: Problem, card: Card) -> Choice:
    return _triton_product("grouped_mm", problem, card)


def _up_projection(problem: Problem, card: Card) -> Choice:
    return _triton_product("up_projection", problem, card)


def _down_backward(problem: Problem, card: Card) -> Choice:
    choice = _triton_product("down_backward", problem, card)
    streams = not problem.gathered or problem.group_rows <= _FEW_ROWS
    if (
        architecture_of(card).fuses_down_backward
        and problem.aligned_rows
        and streams
        and problem.layout != "interleaved"
    ):
        return choice._replace(variants=())
    reason = f"{choice.reason}; the activation's gradient is a launch of its own, as fusing it gains nothing here"
    return choice._replace(kernel="grouped_mm", reason=reason)


def _few_tokens(problem: Problem, card: Card) -> Choice:
    width = problem.width
    tiles = Tiles(16, 64, block_for(problem.K, 256 // width, 16), 4, 4, residents=2 if _is_roomy(card) else 1)
    return Choice(problem.kind, _fit(card, tiles, width), "a few tokens need no sort")


def expands(rows: int, experts: int, width: int) -> bool:
    """Whether a quantised weight goes through a scratch buffer. Triton cannot feed an fp64 product from bytes."""
    return width == 8 or rows > _DECODING_ROWS * experts


def window_experts(experts: int, expert_bytes: int) -> int:
    """How many experts the scratch buffer holds: as few as need no further window."""
    return cdiv(experts, cdiv(experts, max(1, _SCRATCH_BYTES // expert_bytes)))


def _decoding_rows(group_rows: int, width: int) -> int:
    """Each tile of rows decodes the weight again, so one should hold a whole group, of a size that varies."""
    return block_for(3 * group_rows // 2, 128 if width == 2 else 32, 16)


def _takes_wide_tiles(encoding: str) -> bool:
    """In order, nvfp4 is decoded in fp32, which leaves no registers for them."""
    return FORMATS[encoding].packing > 1 and encoding != "nvfp4"


def decodes_in_order(encoding: str, group_rows: int, width: int, card: Card) -> bool:
    """Whether the order that `batch_invariant` asks for is also the faster: only it has registers for a wide tile."""
    is_streamed = width == 2 and _decoding_rows(group_rows, width) == 32 <= architecture_of(card).streaming_rows
    return is_streamed and _takes_wide_tiles(encoding)


def _streaming_tiles(problem: Problem, card: Card, rows: int) -> Tiles:
    """Tiles of two warps, whose products take both operands from registers, and of which many share an SM."""
    packed, long = FORMATS[problem.encoding or ""].packing > 1, problem.K >= 1024
    few_slots = rows == 8 and problem.rows <= 8
    few = problem.kind.startswith("few_")
    lines = packed and architecture_of(card).whole_lines and not few
    wide = _takes_wide_tiles(problem.encoding or "")
    if rows == 32:
        cols, K = 128 if wide else 64, 128
    elif problem.invariant and not packed and not few:
        cols, K = 64, 128
    elif problem.invariant and lines and (long or not wide):
        cols, K = 64, 128 if problem.encoding in ("mxfp4", "nvfp4") else 256  # fp4 takes more registers for a step
    elif packed and rows > 8:
        cols, K = 128, 128
    else:
        cols, K = 32 if long and not packed else 64, 256 if long else 128
    if problem.invariant and few_slots:
        cols = 32  # decoding in order is more work, which more CTAs share
    run = 32 if packed and problem.K > 64 else 0
    return Tiles(rows, cols, K, 2, 3 if long or rows > 8 else 4, residents=8, waves=4, run=run, whole_lines=lines)


def _decoding(problem: Problem, card: Card) -> Choice:
    few, roomy, width = problem.kind.startswith("few_"), _is_roomy(card), problem.width
    rows = 16 if few else _decoding_rows(problem.group_rows, width)
    if width > 2:
        tiles = Tiles(rows, 32, 32, 4, 2, residents=2)
    elif rows <= architecture_of(card).streaming_rows and problem.decodes == "nk":
        tiles = _streaming_tiles(problem, card, 8 if few and problem.group_rows <= 4 else rows)
    elif rows <= 32:
        tiles = Tiles(rows, 64, 128, 4, 4, residents=4 if roomy else 2)
    elif problem.decodes == "nk":
        deep = roomy and rows == 64
        tiles = Tiles(rows, 128, 128 if deep else 64, 4 if roomy else 8, 3 if deep else 4, residents=2 if roomy else 1)
    else:
        tiles = Tiles(rows, 128, 64, 4 if roomy else 8, 3, residents=2 if roomy else 1)
    tiles = tiles._replace(cols=_narrowed(tiles.cols, problem.cols), K=block_for(problem.K, tiles.K, 32))
    if problem.invariant and width == 2:
        tiles = tiles._replace(K=max(tiles.K, 64), run=0)
    kernel = "grouped_mm" if problem.kind in ("product", "down_backward") else problem.kind
    return Choice(kernel, tiles, "with few rows, the main loop decodes the weight")


def _narrow(problem: Problem, card: Card) -> Choice:
    """As tall as the product that it feeds, so that the two share a tile table."""
    rows, width = _triton_product("narrow", problem, card).tiles.rows, problem.width
    cols, K = block_for(problem.cols, 64, 32), block_for(problem.K, 128 // width, 16)
    tiles = Tiles(rows, cols, K, 4, 5, residents=2 if _is_roomy(card) else 1)
    return Choice("narrow", _fit(card, tiles, width), "reading the rows is all the work")


def _narrow_wgrad(problem: Problem, card: Card) -> Choice:
    width = problem.width
    rows = _narrowed(128 if width == 2 else 64, problem.K)
    tiles = Tiles(rows, block_for(problem.cols, 64, 16), 128 // width, 4, 3)
    if problem.groups == 1 and width == 2:  # there are few tiles, so each must keep more loads in flight
        tiles = _fit(card, tiles._replace(rows=_narrowed(64, problem.K), K=128, stages=5), width)
    return Choice("narrow_wgrad", tiles, "reading the rows is all the work, so several CTAs share an SM")


def _wgrad(problem: Problem, card: Card) -> Choice:
    """A gathered operand takes the tile's short side, as its loads cost more."""
    rows, cols, width = problem.K, problem.cols, problem.width
    reason = "the card holds wide tiles"
    if width > 2:
        tiles = Tiles(_narrowed(64, rows), _narrowed(64, cols), 128 // width, 4, 3, residents=2)
        reason = "fp32 and fp64 take small tiles"
    elif not _has_wide_tiles(card):
        tiles = Tiles(_narrowed(128, rows), _narrowed(128, cols), 128 // width, 8, 3)
        reason = "the card's shared memory holds no wider tiles"
    elif problem.gathered == "right":
        tiles = Tiles(_narrowed(256, rows), _narrowed(128, cols), 128 // width, 8, 4)
    else:
        tiles = Tiles(_narrowed(128, rows), _narrowed(256, cols), 128 // width, 8, 4, flatten=not problem.gathered)
    choices = _with_variants(card, tiles, width)
    if problem.gathered:
        # The row map is loaded a stage ahead of the rows that it names, and that stage needs no buffer.
        choices = [each._replace(stages=each.stages + 1) for each in choices]
    tiles, *variants = choices
    return Choice(
        "wgrad", tiles, reason, tuple(variants), gather_cost=3 * (rows if problem.gathered == "right" else cols)
    )


def _scaled_wgrad(problem: Problem, card: Card) -> Choice:
    _, tiles, reason, *_ = _wgrad(problem, card)
    return Choice("scaled_wgrad", tiles if problem.summing == "fast" else _for_promotion(tiles), reason)


def _logits(problem: Problem, card: Card) -> Choice:
    if problem.sums_rows and (problem.invariant or _has_wide_tiles(card)):
        # The tile decides the order of a row's sum. Such a card multiplies a tall one as fast as it reads the weight.
        problem = problem._replace(rows=max(problem.rows, 128))
    _, tiles, reason, *_ = _triton_product(problem.kind, problem, card)
    if problem.vectors and tiles.cols > 128:
        # A vector with an element per thread keeps its own layout, and Triton then moves the whole tile into it.
        tiles, reason = tiles._replace(cols=128), "a bias or class weights need narrower tiles"
    return Choice(problem.kind, tiles, reason)


def _router(problem: Problem, card: Card) -> Choice:
    """Tall tiles read the right operand less often. A weight gradient fills the card by splitting its sum."""
    tall = problem.rows > (64 if problem.kind == "router_wgrad" else 64 * card.sms // cdiv(problem.cols, 128))
    native, cols = problem.width == 2, block_for(problem.cols, 128, 16)
    stages = 4 if native and card.shared_memory > 160_000 else 3
    tiles = Tiles(128 if tall else 64, cols, 64 if native else 32, 8 if tall else 4, stages)
    return Choice("router_product", tiles, "tall tiles fill the card" if tall else "tall tiles would not fill the card")


_SELECTORS: dict[str, Callable[[Problem, Card], Choice]] = {
    "product": _product,
    "up_projection": _up_projection,
    "down_backward": _down_backward,
    "few_up": _few_tokens,
    "few_down": _few_tokens,
    "narrow": _narrow,
    "narrow_wgrad": _narrow_wgrad,
    "wgrad": _wgrad,
    "scaled_wgrad": _scaled_wgrad,
    "logit_stats": _logits,
    "logit_grad": _logits,
    "split_product": _logits,
    "router": _router,
    "router_wgrad": _router,
}


def select(problem: Problem, card: Card) -> Choice:
    rules = architecture_of(card).rules
    choice = rules(problem, card) if rules else ""
    if isinstance(choice, Choice):
        return choice
    if problem.decodes:
        return _decoding(problem, card)
    template = _SELECTORS[problem.kind](problem, card)
    return template._replace(reason=f"{template.reason}; not warp-specialised, as {choice}") if choice else template


def cta_count(card: Card, tiles: Tiles, rows: int, K: int, cols: int) -> int:
    """Of a persistent Triton kernel, whose flattened loop cannot draw tiles from a counter.

    A long product is cut into more shares than there are SMs, which the card deals out as SMs come free. So one that
    a collective holds delays a share, and not the whole.
    """
    at_once = card.sms * tiles.residents
    steps = cdiv(rows, tiles.rows) * cdiv(cols, tiles.cols) * cdiv(K, tiles.K)
    return at_once * max(tiles.waves, min(steps // (at_once * _SHARE_STEPS), 16))


def sums_in_fp8(card: Card, widths: Sequence[int], width: int) -> bool:
    """Whether a weight gradient of the layer is faster in fp8 than in `width` bytes. It asks nothing of the batch.

    Quantising a row by columns costs as the sum of the weight's two `widths`, and the product saves as their product.
    """
    has_kernel = architecture_of(card).rules is not None and not card.no_gluon
    return width > 2 or (has_kernel and widths[0] * widths[1] > _FP8_WGRAD_WIDTH * sum(widths))


def permutes_first(readers: Sequence[Problem], card: Card) -> bool:
    """Whether one permuted copy of some tokens is cheaper than gathering them in each product that reads them."""
    return sum(select(problem, card).gather_cost for problem in readers) > _PERMUTE_COST


def choose(run: Runner, problem: Problem) -> Choice:
    """`select` for a program: the choice goes on record for `explain`, and has variants only if they would be timed."""
    choice = select(problem, run.card)
    rows, cols, K, warps, stages, *_ = choice.tiles
    adapter = f", with an adapter of rank {problem.rank}" if problem.rank else ""
    if problem.encoding:
        adapter += (
            f", in {problem.encoding}{'' if problem.decodes or choice.tiles.decoder else ' through a scratch buffer'}"
        )
    run.note(
        f"{problem.kind} of {problem.groups} x [{problem.K}, {problem.cols}] for about {problem.rows} "
        f"{'gathered ' if problem.gathered else ''}rows{adapter} -> {choice.kernel}, "
        f"tiles {rows} x {cols} x {K}, {warps} warps, {stages} stages: {choice.reason}"
    )
    return choice if run.tunes else choice._replace(variants=())
