"""A group of gloo ranks, forked from this process."""

import faulthandler
import multiprocessing
import time

import torch.distributed as dist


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
