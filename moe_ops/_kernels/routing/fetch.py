"""Copies the experts that some slot has chosen out of pinned host memory, which a kernel can read across the link."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.launch import Launch
from ..._runtime.runner import Config, block_for

# One expert's CTAs keep 512 KiB of reads in flight, several times what fills the link.
_CTAS_PER_EXPERT, _BLOCK = 32, 16384


@triton.jit(do_not_specialize=["num_slots"])
def fetch_kernel(
    sources: tl.tuple,
    targets: tl.tuple,
    sizes: tl.tuple,
    ids: tl.tensor,
    num_slots: tl.tensor,
    SLOTS: tl.constexpr,
    CTAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`sizes` has the bytes of one expert in each stack."""
    expert, share = (tl.program_id(0) // CTAS).to(tl.int64), (tl.program_id(0) % CTAS).to(tl.int64)
    slots = tl.arange(0, SLOTS)
    chose = (tl.load(ids + slots, slots < num_slots, other=0).to(tl.int64) == expert) & (slots < num_slots)
    if tl.max(chose.to(tl.int32)) > 0:
        for part in tl.static_range(len(sources)):
            for start in range(share * BLOCK, sizes[part], CTAS * BLOCK):
                places = start + tl.arange(0, BLOCK)
                inside = places < sizes[part]
                values = tl.load(sources[part] + expert * sizes[part] + places, inside)
                tl.store(targets[part] + expert * sizes[part] + places, values, inside)


def launch_for(sources: Sequence[Tensor], targets: Sequence[Tensor], ids: Tensor, most_slots: int) -> Launch:
    """The stacks are bytes, `[E, n]`. Those of an expert that no slot chose stay unwritten."""
    sizes = tuple(each.shape[1] for each in sources)
    arguments = dict(sources=tuple(sources), targets=tuple(targets), sizes=sizes, ids=ids, num_slots=ids.numel())
    constants = dict(SLOTS=block_for(most_slots, 2 * most_slots), CTAS=_CTAS_PER_EXPERT, BLOCK=_BLOCK)
    return Launch(fetch_kernel, arguments | constants, Config(len(sources[0]) * _CTAS_PER_EXPERT, constants, warps=8))


def fetch(sources: Sequence[Tensor], targets: Sequence[Tensor], ids: Tensor, most_slots: int) -> None:
    """It has no plan: Triton's own dispatch asks the driver at which address the card sees the host's memory."""
    launch = launch_for(sources, targets, ids, most_slots)
    launch(launch.config.ctas, None, *launch.examples.values())
