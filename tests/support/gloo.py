"""Groups of ranks on loopback: gloo ranks that are forked from this process, or this process alone."""

import contextlib
import datetime
import faulthandler
import multiprocessing
import os
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

from . import HAS_GPU

# A rank that waits longer than this for another fails.
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=240)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


@contextlib.contextmanager
def group_of_one(store_file):
    """The default group, on gloo for the CPU and on NCCL for a GPU."""
    with mock.patch.dict(os.environ, LOOPBACK):
        if HAS_GPU:
            torch.cuda.set_device(0)
        backend, store = "cpu:gloo,cuda:nccl" if HAS_GPU else "gloo", dist.FileStore(str(store_file), 1)
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=COLLECTIVE_TIMEOUT)
        try:
            yield
        finally:
            dist.destroy_process_group()


def run_ranks(serve, ranks, store_file, *, collective_timeout, seconds):
    """Calls `serve(rank)` on each rank, and returns their exit codes. Ranks that outlast `seconds` are killed."""

    def main(rank):
        faulthandler.dump_traceback_later(seconds - 10)  # shows where a rank hangs, before it is killed
        store = dist.FileStore(str(store_file), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=collective_timeout)
        serve(rank)
        dist.barrier()
        dist.destroy_process_group()

    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    processes = [fork.Process(target=main, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    return [process.exitcode for process in processes]
