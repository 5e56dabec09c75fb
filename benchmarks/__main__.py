"""Checks the ops against plain PyTorch, times both, and prints tables. Run `python -m benchmarks` on a GPU."""

import argparse
import functools
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch

from . import growth, head, kernels, layer, lora, loss, quantized, report, router, sft, small, timing
from .shapes import HEADS, LAYERS, Row

# The small jobs come first, as the host is slower once a job has used the profiler.
JOBS: dict[str, Callable[[], Iterator[Row]]] = small.JOBS | sft.JOBS
JOBS |= {
    f"{kind}/{shape}": functools.partial(function, shape)
    for kind, function, shapes in (
        ("layer", layer.step, LAYERS),
        ("loss", loss.step, HEADS),
        ("fp8-layer", layer.fp8_step, LAYERS),
        ("gemm", kernels.grouped_mm, LAYERS),
        ("fp8-gemm", kernels.scaled_grouped_mm, LAYERS),
        ("movement", kernels.movement, ["qwen3-30b", "fine-7b"]),
        ("growth", growth.ten_times, ["qwen3-30b"]),
        ("cold", layer.first_step, ["qwen3-30b"]),
    )
    for shape in shapes
}
JOBS |= head.JOBS | lora.JOBS | quantized.JOBS | router.JOBS


def _fill_caches(names: list[str], workers: int) -> None:
    """Runs the jobs side by side and discards their times. One that runs out of memory just compiles later."""

    # The jobs already fill the cores, so none starts compile workers of its own.
    environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    def run(name: str) -> None:
        subprocess.run(
            [sys.executable, "-m", "benchmarks", name, "--once"], capture_output=True, check=False, env=environment
        )

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(run, [name for name in names if not name.startswith(("cold", "quantized/gpt-oss"))]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"starts of job names (default: all). Jobs: {', '.join(JOBS)}")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--chart", type=Path, help="draw the chart here (needs matplotlib)")
    parser.add_argument("--load", type=Path, help="report the results in this JSON file instead of measuring")
    parser.add_argument("--compile-workers", type=int, default=0, help="first compile in this many processes")
    parser.add_argument("--once", action="store_true", help="time a single run: enough to compile and check")
    options = parser.parse_args()
    timing.single_run = options.once
    names = list(dict.fromkeys(name for start in options.jobs or [""] for name in JOBS if name.startswith(start)))
    if not names:
        parser.error(f"no job starts with {' or '.join(options.jobs)}")

    failed = []
    if options.load:
        results = json.loads(options.load.read_text())
    elif not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA device")
    else:
        if options.compile_workers:
            _fill_caches(names, options.compile_workers)
        packages = metadata.packages_distributions()
        installed = [
            packages[name][0]
            for name in ("torch", "triton", "liger_kernel", "cut_cross_entropy", "sonicmoe")
            if name in packages
        ]
        results = {
            "card": torch.cuda.get_device_name(),
            "versions": {name: metadata.version(name) for name in installed},
            "rows": [],
        }
        for name in names:
            torch.manual_seed(0)
            torch.compiler.reset()
            try:
                results["rows"] += JOBS[name]()
            except Exception:
                failed.append(name)
                traceback.print_exc()
            torch.cuda.empty_cache()
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(
        results["card"], *(f"{name} {version}" for name, version in results["versions"].items()), sep=", ", end="\n\n"
    )
    print(report.tables(results["rows"]))
    if options.chart:
        report.draw_chart(results, options.chart)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
