"""The jobs by name, and the processes that run them."""

import functools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

from . import (
    beside_unsloth,
    collective,
    fp8,
    generate,
    growth,
    head,
    invariance,
    kernels,
    layer,
    lora,
    loss,
    offload,
    parallel,
    plain,
    quantized,
    replay,
    router,
    sft,
    small,
    timing,
)
from .shapes import HEADS, LAYERS, Row

JOBS: dict[str, Callable[[], Iterator[Row]]] = small.JOBS | sft.JOBS | generate.JOBS
JOBS |= {
    f"{kind}/{shape}": functools.partial(function, shape)
    for kind, function, shapes in (
        ("layer", layer.step, LAYERS),
        ("loss", loss.step, HEADS),
        ("fp8-layer", fp8.step, LAYERS),
        ("fp8-lora", fp8.frozen, ["qwen3-30b"]),
        ("fp8-torchao", fp8.beside_torchao, ["qwen3-30b", "deepseek-v3"]),
        ("collective", collective.step, ["qwen3-30b"]),
        ("gemm", kernels.grouped_mm, LAYERS),
        ("fp8-gemm", fp8.product, LAYERS),
        ("movement", kernels.movement, ["qwen3-30b", "fine-7b"]),
        ("growth", growth.ten_times, ["qwen3-30b"]),
        ("cold", layer.first_step, ["qwen3-30b"]),
    )
    for shape in shapes
}
JOBS |= head.JOBS | invariance.JOBS | lora.JOBS | plain.JOBS | quantized.JOBS | replay.JOBS | router.JOBS
JOBS |= offload.JOBS | parallel.JOBS | beside_unsloth.JOBS


def fill_caches(names: list[str], workers: int) -> None:
    """Runs the jobs side by side and discards their times. One that runs out of memory just compiles later."""

    # The jobs already fill the cores, so none starts compile workers of its own.
    environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    def run(name: str) -> None:
        subprocess.run(
            [sys.executable, "-m", "benchmarks", name, "--once"], capture_output=True, check=False, env=environment
        )

    with ThreadPoolExecutor(workers) as pool:
        list(
            pool.map(
                run, [name for name in names if not name.startswith(("cold", "offload", "whole", "quantized/gpt-oss"))]
            )
        )


def _rows(name: str, once: bool) -> list[Row]:
    timing.single_run = once
    torch.manual_seed(0)
    return list(JOBS[name]())


def measure(name: str, *, once: bool) -> list[Row]:
    """Runs the job in a new process, since launches stay slower in one that has used the profiler."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_rows, name, once).result()
