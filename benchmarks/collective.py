"""The layer's step while another stream holds some SMs, as the collectives of FSDP and DDP do through backward."""

import statistics
import time
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

import moe_ops

from . import timing
from .layer import Steps
from .shapes import LAYERS, Row, choices
from .timing import Work, wall_ms

HELD = 0, 4, 16


@triton.jit(do_not_specialize=["nanoseconds"])
def _hold(out: tl.tensor, nanoseconds: tl.tensor) -> None:
    """With 16 warps, no product's CTA fits beside it."""
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass
    tl.store(out + tl.arange(0, 512), 0)


def beside_ms(work: Work, held: int, runs: int, rough_ms: float) -> float:
    """The first third of the calls lets the clock settle."""
    if held:
        with torch.cuda.stream(torch.cuda.Stream()):
            out = torch.empty(512, dtype=torch.int32, device="cuda")
            _hold[(held,)](out, int(3e6 * runs * rough_ms), num_warps=16)
        time.sleep(0.002)
    for calls in (runs // 2, runs):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.current_stream().synchronize()
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return 1e3 * elapsed / runs


def by_sms_held(work: Work) -> dict[int, float]:
    rough = min(wall_ms(work, 1) for _ in range(2))
    rounds, runs = (1, 1) if timing.single_run else (3, max(3, round(120 / rough)))
    times = [[beside_ms(work, held, runs, rough) for held in HELD] for _ in range(rounds)]
    return dict(zip(HELD, map(statistics.median, zip(*times, strict=True)), strict=True))


def step(name: str) -> Iterator[Row]:
    steps = Steps(LAYERS[name])
    ms = by_sms_held(steps.of(moe_ops.experts, choices(steps.layer)))
    slowdowns = {f"time with {held} held": ms[held] / ms[0] for held in HELD[1:]}
    yield {"table": "Expert layer beside a collective", "shape": name, "alone ms": ms[0], **slowdowns}
