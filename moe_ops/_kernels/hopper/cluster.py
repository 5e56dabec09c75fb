"""Clusters of two CTAs, which take each step together, and share the loads of its right operand.

Where their tiles lie in the same columns, each multicasts half of that operand to both. That spares a third of the
reads from L2, and with them power, which is what limits a large product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..._runtime.ptx import MULTICAST, REMOTE
from .releases import tma_load

_MULTICAST, _REMOTE = gl.constexpr(f"{MULTICAST} $1"), gl.constexpr(f"{REMOTE} $1")


@gluon.jit
def rank() -> gl.tensor:
    return gl.program_id(0) & 1


@gluon.jit
def sync() -> None:
    """Every warp of both CTAs must call this, before any touches the other's barriers."""
    MEET: gl.constexpr = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(MEET, "=r", [], gl.int32, False, 1)


@gluon.jit
def can_share() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %cluster_nctarank;", "=r", [], gl.int32, True, 1) == 2


@gluon.jit
def share_a_band(entry: gl.tuple, first: gl.tensor) -> gl.tensor:
    """Whether the peer's tile lies in the same columns, where this one has that entry of a table and that first row."""
    band_start, height = entry[1], entry[3] >> 8
    return can_share() & gl.where(rank() == 0, first + 128 < band_start + height * 128, first > band_start)


@gluon.jit
def load_half(
    source: tma.tensor_descriptor,
    corner: gl.tuple,
    full: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
    shares: gl.tensor,
    HALF: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Half of the right operand. Of one that the two share, the first loads the first half."""
    if S.CLUSTER:
        receivers = gl.where(shares, 3, rank() + 1).to(gl.int16)
        gl.inline_asm_elementwise(_MULTICAST, "=r,h", [receivers], gl.int32, False, 1)
    tma_load(source, corner, full, block, (rank() == HALF) | ~shares if S.CLUSTER else True)


@gluon.jit
def arrive_at_peer(empty: gl.shared_memory_descriptor, exists: gl.tensor) -> None:
    """A second arrival, after a consumer's own."""
    gl.inline_asm_elementwise(_REMOTE, "=r,r", [1 - rank()], gl.int32, False, 1)
    mbarrier.arrive(empty, pred=exists)


@gluon.jit
def drain(empty: gl.shared_memory_descriptor, cursor: gl.tensor) -> None:
    """A CTA must not end while arrivals are on their way to it."""
    STAGES: gl.constexpr = empty.shape[0]
    for later in range(cursor, cursor + STAGES):
        mbarrier.wait(empty.index(later % STAGES), (later // STAGES + 1) % 2)
