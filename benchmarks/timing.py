"""Measuring time and memory on the GPU."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Work = Callable[[], object]
# Set where only compiling and checking matter.
single_run = False
_SETTLING_MS, _BLOCK_MS = 70, 150


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def wall_ms(work: Work, runs: int) -> float:
    """The time of one among so many calls in a row, from an idle card until it is idle again."""
    _wait()
    start = time.perf_counter()
    for _ in range(runs):
        work()
    _wait()
    return 1e3 * (time.perf_counter() - start) / runs


def compare_ms(works: Mapping[str, Work], runs: int = 3, rounds: int = 3) -> dict[str, float]:
    """Wall times, the host's share included: medians over rounds in which each contender has a block of its own.

    The card's clock follows its recent power draw, so contenders that took turns call by call would slow each other
    unequally. A block has at least `runs` calls, and follows untimed ones that let the clock settle.
    """
    rough = {name: min(wall_ms(work, 1) for _ in range(2)) for name, work in works.items()}
    if single_run:
        return rough
    times: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(rounds):
        for name in reversed(list(works)) if turn % 2 else works:
            wall_ms(works[name], math.ceil(_SETTLING_MS / rough[name]))
            times[name].append(wall_ms(works[name], max(runs, math.ceil(_BLOCK_MS / rough[name]))))
    return {name: statistics.median(values) for name, values in times.items()}


def launches_us(work: Work, runs: int = 5) -> list[tuple[str, float]]:
    """Each launch of a call, in order, with its mean time on the card."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_ms(work, runs)
    events = sorted(
        (each for each in profile.events() if each.device_type.name == "CUDA"), key=lambda each: each.time_range.start
    )
    count = len(events) // runs
    return [
        (events[place].name, statistics.mean(each.device_time for each in events[place::count]))
        for place in range(count)
    ]


def kernel_ms(work: Work, runs: int = 5) -> float:
    """The time inside kernels. Launches stay slower once the profiler has run, so take wall times first."""
    return sum(us for _, us in launches_us(work, runs)) / 1e3


@functools.cache
def copy_gb_per_s() -> float:
    """What a large device-to-device copy reads and writes."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / compare_ms({"copy": lambda: target.copy_(source)})["copy"] / 1e6


def graphed(work: Work, pool: Any) -> Work:
    """The work as a CUDA graph, for kernels that take less time than their launch."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream):
        work()
    return graph.replay


def compare_graphed_ms(works: Mapping[str, Work], repeats: int = 1) -> dict[str, float]:
    """`compare_ms` without the host's share."""
    pool = torch.cuda.graph_pool_handle()  # no result is kept, so the graphs can share memory
    graphs = {
        name: graphed(lambda work=work: [work() is None for _ in range(repeats)], pool) for name, work in works.items()
    }
    return {name: value / repeats for name, value in compare_ms(graphs).items()}


def peak_mib(work: Work) -> float:
    """The most memory in use during the work, beyond what was in use before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
