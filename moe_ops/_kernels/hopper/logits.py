"""The summed loss's product, for a head without bias, scale or cap. It writes what `logit_stats_kernel` does there."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..head.logits import Partials, stored_shift
from ..head.operands import Settings, is_column, power, valid_labels
from .pipeline import Place
from .producer import Sources, open_groups
from .stores import run_storing


class Exponentiate(NamedTuple):
    labels: Any
    peak: Any
    mass: Any


@gluon.jit
def _own_rows(total: gl.tensor, place: Place, ROW: gl.constexpr) -> gl.tensor:
    return place.first + ROW + gl.arange(0, 64, gl.SliceLayout(1, total.type.layout))


@gluon.jit
def _load_labels(extra: Exponentiate, total: gl.tensor, place: Place, ROW: gl.constexpr) -> gl.tensor:
    rows = _own_rows(total, place, ROW)
    return gl.load(extra.labels + rows, rows < place.end, other=-1)


@gluon.jit
def _exponentials(
    extra: Exponentiate, labels: gl.tensor, total: gl.tensor, place: Place, ROW: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    COL_TILES: gl.constexpr = (S.N + 255) // 256
    rows = _own_rows(total, place, ROW)
    lanes = gl.arange(0, 256, gl.SliceLayout(0, total.type.layout))[None, :]
    masked, own = total, valid_labels(labels, S.N) - place.corner * 256
    # Most tiles have neither a label nor the edge.
    if (gl.min(own.to(gl.uint32)) < 256) | (place.corner == S.N // 256):
        exists = (lanes < S.N % 256) | (place.corner < S.N // 256)
        masked = gl.where(exists & ~is_column(lanes, own), masked, -(2.0**102))
    peak = stored_shift(gl.maximum(gl.max(masked, 1), -1e30))
    powers = power(masked - peak[:, None])
    spots, done = rows.to(gl.int64) * COL_TILES + place.corner, (rows < place.end) & (place.corner < COL_TILES)
    gl.store(extra.peak + spots, peak, done)
    gl.store(extra.mass + spots, gl.sum(powers, 1), done)
    return powers


@gluon.jit(do_not_specialize=["left_rows"])
def hopper_logit_stats_kernel(
    sources: Sources,
    left_rows: gl.tensor,
    exps: gl.tensor,
    head: Settings,
    partials: Partials,
    L: gl.constexpr,
    S: gl.constexpr,
) -> None:
    gl.static_assert(L.SPLITS == (S.N + 255) // 256)
    extra = Exponentiate(head.labels, partials.peak, partials.mass)
    target = open_groups(exps, L.WIDTH, L.WIDTH, S.PIECE)
    run_storing(sources, left_rows, None, target, S, None, extra, _load_labels, _exponentials)
