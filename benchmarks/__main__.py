"""Checks the ops against plain PyTorch, times both, and prints tables. Run `python -m benchmarks` on a GPU."""

import argparse
import json
import sys
import traceback
from importlib import metadata
from pathlib import Path

import torch

from . import report
from .jobs import JOBS, fill_caches, measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"starts of job names (default: all). Jobs: {', '.join(JOBS)}")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--chart", type=Path, help="draw the chart here (needs matplotlib)")
    parser.add_argument("--load", type=Path, help="report the results in this JSON file instead of measuring")
    parser.add_argument("--compile-workers", type=int, default=0, help="first compile in this many processes")
    parser.add_argument("--once", action="store_true", help="time a single run: enough to compile and check")
    options = parser.parse_args()
    names = list(dict.fromkeys(name for start in options.jobs or [""] for name in JOBS if name.startswith(start)))
    if not names:
        parser.error(f"no job starts with {' or '.join(options.jobs)}")

    failed = []
    if options.load:
        results = json.loads(options.load.read_text())
    elif not torch.cuda.is_available() and names != ["plain/cpu"]:
        parser.error("all benchmarks but plain/cpu need a CUDA device")
    else:
        if options.compile_workers:
            fill_caches(names, options.compile_workers)
        packages = metadata.packages_distributions()
        installed = [
            packages[name][0]
            for name in ("torch", "triton", "liger_kernel", "cut_cross_entropy", "sonicmoe")
            if name in packages
        ]
        results = {
            "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
            "versions": {name: metadata.version(name) for name in installed},
            "rows": [],
        }
        for name in names:
            try:
                results["rows"] += measure(name, once=options.once)
            except Exception:
                failed.append(name)
                traceback.print_exc()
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
