"""Measuring time and memory on the GPU."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Work = Callable[[], object]
# Set where only compiling and checking matter.
single_run = False


def _event_times(work: Work, runs: int) -> list[float]:
    """Milliseconds by CUDA events. An untimed run goes first, so that the host is ahead of the device."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    work()
    for start, end in events:
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def median_ms(work: Work, runs: int = 9) -> float:
    work()
    return statistics.median(_event_times(work, runs))


def compare_ms(works: Mapping[str, Work], runs: int = 3, rounds: int = 4) -> dict[str, float]:
    """Medians over rounds in which the contenders take turns.

    The card's clock follows its recent power draw, so every other round runs in reverse.
    """
    times: dict[str, list[float]] = {name: [] for name in works}
    runs, rounds = (1, 1) if single_run else (runs, rounds)
    for turn in range(rounds):
        for name in reversed(list(works)) if turn % 2 else works:
            times[name] += _event_times(works[name], runs)
    return {name: statistics.median(values) for name, values in times.items()}


@functools.cache
def copy_gb_per_s() -> float:
    """What a large device-to-device copy reads and writes."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source)) / 1e6


def graphed(work: Work, pool: Any = None) -> Work:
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


def host_ms(work: Work, runs: int = 25) -> float:
    """How long the call takes to return when calls follow each other. They are too few to fill the launch queue."""
    times = []
    torch.cuda.synchronize()
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def peak_mib(work: Work) -> float:
    """The most memory in use during the work, beyond what was in use before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
