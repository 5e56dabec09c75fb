"""A router's arithmetic on a tile of whole rows, keeping its relative precision where scores underflow or saturate."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Scoring(NamedTuple):
    E: int
    K: int
    SCORE: str
    RENORMALIZE: bool
    GROUPS: int
    TOP_GROUPS: int
    # Whether there is a balance loss, and a z-loss.
    BALANCE: bool
    Z: bool
    LARGEST: float  # the largest finite number in the type of the sums
    # A tile has `BT` tokens, and `BG` groups of `BS` columns each.
    BT: int
    BG: int
    BS: int


class Softmax(NamedTuple):
    shares: Any
    is_top: Any  # marks one likeliest expert in each row
    log_total: Any


@triton.jit
def columns_of(S: tl.constexpr) -> tl.tuple:
    """The expert in each of a tile's columns, which rise with them, and whether there is one."""
    columns = tl.arange(0, S.BG * S.BS)
    if S.BG * S.BS == S.E:
        return columns, tl.full(columns.shape, 1, tl.int1)
    elif S.GROUPS == 1:
        return columns, columns < S.E
    else:
        group, place = columns // S.BS, columns % S.BS
        return group * (S.E // S.GROUPS) + place, (group < S.GROUPS) & (place < S.E // S.GROUPS)


@triton.jit
def load_logits(pointers: tl.tensor, inside: tl.tensor, S: tl.constexpr, SUM: tl.constexpr) -> tl.tensor:
    """Infinities become the largest numbers, so that a row of -inf is a tie."""
    values = tl.load(pointers, inside, other=0.0).to(SUM)
    largest = tl.full((), S.LARGEST, SUM)
    return tl.where(values > largest, largest, tl.where(values < -largest, -largest, values))


@triton.jit
def _log1p_ratio(values: tl.tensor) -> tl.tensor:
    """`log(1 + v) / v`. The rounding of the sum cancels in the quotient."""
    rounded = 1 + values
    return tl.where(rounded == 1, 1.0, tl.log(rounded)) / tl.where(rounded == 1, 1.0, rounded - 1)


@triton.jit
def logs_and_slopes(values: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The scores' logarithms, up to a constant in each row for a softmax, and their derivatives."""
    if S.SCORE == "softmax":
        return values, tl.full(values.shape, 1, values.dtype)
    else:
        tail, low = tl.exp(-tl.abs(values)), values < 0
        ratio = _log1p_ratio(tail)
        if S.SCORE == "sigmoid":
            return tl.where(low, values, 0.0) - tail * ratio, tl.where(low, 1.0, tail) / (1 + tail)
        else:
            # Below zero, the softplus is taken over `exp(values)`, which may underflow.
            softplus = tl.where(low, ratio, values + tail * ratio)
            return 0.5 * (tl.where(low, values, 0.0) + tl.log(softplus)), 0.5 / (1 + tail) / softplus


@triton.jit
def softmax_among(logs: tl.tensor, among: tl.tensor) -> Softmax:
    columns = tl.arange(0, logs.shape[1])[None, :]
    top = tl.max(tl.where(among, logs, float("-inf")), 1, keep_dims=True)
    is_top = columns == tl.min(tl.where(among & (logs == top), columns, logs.shape[1]), 1, keep_dims=True)
    powers = tl.where(among, tl.exp(logs - top), 0.0)
    others = tl.sum(tl.where(is_top, 0.0, powers), 1, keep_dims=True)
    return Softmax(powers / (1 + others), is_top, top + others * _log1p_ratio(others))


@triton.jit
def softmax_of_slots(logs: tl.tensor, slots: tl.tensor) -> Softmax:
    """The share of one of each expert's `slots`. Where no expert has two, the division is by exactly 1."""
    softmax = softmax_among(logs, slots != 0)
    total = 1 + tl.sum(softmax.shares * (slots - 1).to(logs.dtype), 1, keep_dims=True)
    return Softmax(softmax.shares / total, softmax.is_top, softmax.log_total)


@triton.jit
def through_softmax(softmax: Softmax, upstream: tl.tensor) -> tl.tensor:
    """Taking `upstream` relative to the likeliest expert's avoids the `1 - p` of the usual formula."""
    centred = upstream - tl.sum(tl.where(softmax.is_top, upstream, 0.0), 1, keep_dims=True)
    return softmax.shares * (centred - tl.sum(softmax.shares * centred, 1, keep_dims=True))


@triton.jit
def _ranked(keys: tl.tensor) -> tl.tensor:
    """NaN counts as infinity, so that it is chosen, and shows in the probabilities."""
    return tl.where(keys == keys, keys, float("inf"))


@triton.jit
def _highest(keys: tl.tensor, among: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return among & (keys == tl.max(tl.where(among, keys, float("-inf")), AXIS, keep_dims=True))


@triton.jit
def _best(keys: tl.tensor, tie_breakers: tl.tensor, among: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Marks the first of the highest keys along the last axis. Neither they nor `tie_breakers` may be NaN."""
    tied = _highest(keys, among, AXIS)
    if tie_breakers is not None:
        tied = _highest(tie_breakers, tied, AXIS)
    places = tl.arange(0, keys.shape[AXIS])
    return places == tl.min(tl.where(tied, places, keys.shape[AXIS]), AXIS, keep_dims=True)


@triton.jit
def _merits(values: tl.tensor, real: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Scores as a coarse term and a fine one that their sum might absorb. In fp32 the fine one would underflow."""
    wide = values.to(tl.float64)
    if S.SCORE == "sigmoid":
        power = tl.exp(-tl.abs(wide))
        tail = power / (1 + power)
        return (wide > 0).to(tl.float64), tl.where(wide > 0, -tail, tail)
    elif S.SCORE == "softmax":
        return tl.zeros(wide.shape, tl.float64), softmax_among(wide, real).shares
    else:
        return tl.zeros(wide.shape, tl.float64), tl.exp(logs_and_slopes(wide, S)[0])


@triton.jit
def _by_group(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (S.BT, S.BG, S.BS))


@triton.jit
def _in_best_groups(
    coarse: tl.tensor, fine: tl.tensor, logits: tl.tensor, real: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Marks the experts of the groups whose two best merits have the largest sum. Tiles are `[BT, BG, BS]`."""
    keys = _ranked(coarse + fine)
    first = _best(keys, logits, real, 2)
    pair = first | _best(keys, logits, real & ~first, 2)
    coarse_sum, fine_sum = tl.sum(tl.where(pair, coarse, 0.0), 2), tl.sum(tl.where(pair, fine, 0.0), 2)
    total = coarse_sum + fine_sum
    sums, absorbed = _ranked(total), _ranked(fine_sum - (total - coarse_sum))
    exists = tl.arange(0, S.BG)[None, :] < S.GROUPS
    kept = tl.zeros((S.BT, S.BG), tl.int32)
    for _ in range(S.TOP_GROUPS):
        kept = tl.where(_best(sums, absorbed, exists & (kept == 0), 1), 1, kept)
    return real & (kept != 0)[:, :, None]


@triton.jit
def rank_experts(values: tl.tensor, bias: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each expert's place among its token's choices, and `K` or more if it is not chosen."""
    experts, exists = columns_of(S)
    logits = _ranked(values)
    eligible = tl.broadcast_to(exists[None, :], values.shape)
    if bias is not None or S.GROUPS > 1:
        coarse, fine = _merits(values, eligible, S)
        if bias is not None:
            coarse += tl.load(bias + experts, exists, other=0.0).to(tl.float64)[None, :]
        merits = _ranked(coarse + fine)
        if S.GROUPS > 1:
            best = _in_best_groups(
                _by_group(coarse, S), _by_group(fine, S), _by_group(logits, S), _by_group(eligible, S), S
            )
            eligible = tl.reshape(best, values.shape)
    ranks = tl.where(eligible, S.K, S.K + 1).to(tl.int32)
    for rank in range(S.K):
        if bias is None:
            chosen = _best(logits, None, ranks == S.K, 1)
        else:
            # Logits order the experts whose merits round to the same number.
            chosen = _best(merits, logits, ranks == S.K, 1)
        ranks = tl.where(chosen, rank, ranks)
    return ranks
