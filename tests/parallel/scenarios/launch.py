"""`python -m tests.parallel.scenarios.launch DIRECTORY [SCENARIO ...]` runs scenarios on gloo ranks on loopback.

Importing PyTorch costs more than most scenarios do, so ranks are forked, and one group of each size serves them all.
"""

import functools
import gc
import json
import os
import sys
import traceback
from pathlib import Path

import torch

import moe_ops

from ...support.gloo import COLLECTIVE_TIMEOUT, LOOPBACK, run_ranks
from . import SCENARIOS

# The order in which the groups hand on a checkpoint.
GROUPS = (2, 4, 1)
ROOT = Path(__file__).parents[3]
# Seconds for a whole group.
GROUP_TIMEOUT = 420


def cpu_environment():
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    plain = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    # Vectorised C++ takes several times as long to compile.
    compiler = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    return {**os.environ, **LOOPBACK, **plain, **compiler, "PYTHONPATH": path}


def _serve(directory, ranks, names, rank):
    outcomes = {}
    for name in names:
        torch.manual_seed(0)
        try:
            SCENARIOS[name].function(directory)
            outcomes[name] = ""
        except BaseException:
            outcomes[name] = traceback.format_exc()
        (directory / f"{ranks}-{rank}.json").write_text(json.dumps(outcomes))
        # After a failure the ranks may be in different collectives. Leaving ends the others' waits.
        if outcomes[name]:
            os._exit(1)


def _run_group(directory, ranks, names):
    """Maps each scenario to what went wrong in it, on any rank; an empty string means that it passed on all."""
    serve, store = functools.partial(_serve, directory, ranks, names), directory / f"{ranks}.store"
    codes = run_ranks(serve, ranks, store, collective_timeout=COLLECTIVE_TIMEOUT, seconds=GROUP_TIMEOUT)

    failures = dict.fromkeys(names, "")
    for rank, code in enumerate(codes):
        report = directory / f"{ranks}-{rank}.json"
        outcomes = json.loads(report.read_text()) if report.exists() else {}
        for name in names:
            if outcome := outcomes.get(name, f"ended with code {code} before finishing this"):
                failures[name] += f"rank {rank}: {outcome}\n"
    return failures


def _warm_up():
    """Imports and tables that a process's first compilation needs are made once, rather than in every rank."""
    import torch.distributed.checkpoint.state_dict

    # Nothing here may need a gradient: autograd refuses to run in the child of a process that has run it.
    x, w = torch.ones(3, 2), torch.ones(2, 2, 4)
    torch.compile(moe_ops.grouped_mm, fullgraph=True, dynamic=True)(x, w, torch.tensor([1, 3]))
    torch.compiler.reset()


def main(directory, chosen):
    """`chosen` holds scenarios by name, or as `ranks:name` for one size of group."""
    _warm_up()
    gc.freeze()  # or each rank's first collection would copy the whole heap
    failures = {}
    for ranks in GROUPS:
        names = [name for name in SCENARIOS if ranks in SCENARIOS[name].ranks and {name, f"{ranks}:{name}"} & {*chosen}]
        failures[ranks] = _run_group(directory, ranks, names) if names else {}
    (directory / "failures.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(SCENARIOS))
