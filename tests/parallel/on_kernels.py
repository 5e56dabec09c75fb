"""`python -m tests.parallel.on_kernels RANKS DIRECTORY [CHECK ...]` runs the exchanges' kernels between processes.

With a GPU the ranks share it, over NCCL and symmetric memory. They take turns on the card, which shows values and
deadlocks, but no speed. Without one, the symmetric exchange's kernels run in the interpreter, on mapped files.
"""

import contextlib
import datetime
import faulthandler
import functools
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_ops import parallel
from moe_ops._ops.parallel import buffers

from ..support import HAS_GPU, KERNEL_DEVICE, launches
from ..support.gloo import LOOPBACK
from ..support.paths import generated_code, running_on
from .scenarios import experts, modules
from .scenarios.experts import E, K

SECONDS = 400
SYMMETRIC = parallel.Symmetric(max_tokens=300 if HAS_GPU else 12)
EXCHANGES = [SYMMETRIC, parallel.AllToAll(), parallel.AllToAll(chunks=2)] if HAS_GPU else [SYMMETRIC]
WIDTHS = (256, 128) if HAS_GPU else (24, 16)
USUAL = dict(device=KERNEL_DEVICE, dtype=torch.bfloat16, widths=WIDTHS)
CHECKS = {}
WHOLLY_INTERPRETED = "every_load", "every_form", "fp16_terms", "compiled"


def on_ranks(*sizes, needs_gpu=False):
    def register(function):
        if HAS_GPU or not needs_gpu:
            CHECKS[function.__name__] = function, sizes
        return function

    return register


def arguments(tokens):
    share, (hidden, inner) = E // dist.get_world_size(), WIDTHS
    shapes = (tokens, hidden), (share, 2 * inner, hidden), (share, hidden, inner)
    x, *weights = ((torch.randn(each, device=KERNEL_DEVICE) / 8).bfloat16().requires_grad_() for each in shapes)
    probs = torch.rand(tokens, K, device=KERNEL_DEVICE, requires_grad=True)
    return x, torch.randint(E, (tokens, K), device=KERNEL_DEVICE), probs, *weights


def step(given, exchange=SYMMETRIC, layer=parallel.experts):
    y = layer(*given, num_experts=E, exchange=exchange)
    return y.detach(), *torch.autograd.grad(y, [each for each in given if each.requires_grad], given[0].detach())


@on_ranks(2, 4)
def a_first_batch_that_is_too_large_raises_everywhere():
    with pytest.raises(ValueError, match="a rank has 5 tokens, and the symmetric buffers hold 4"):
        step(arguments(5 * (dist.get_rank() == 1)), parallel.Symmetric(max_tokens=4))
    with pytest.raises(ValueError, match="all ranks must have the same"):
        step(arguments(1), parallel.Symmetric(max_tokens=4 + dist.get_rank()))


@on_ranks(2, needs_gpu=True)
def a_failed_allocation_raises_everywhere():
    failing = mock.patch("torch.distributed._symmetric_memory.empty", side_effect=RuntimeError("no memory"))
    raising = pytest.raises(RuntimeError, match="unavailable, on rank 1: no memory")
    with failing if dist.get_rank() else contextlib.nullcontext(), raising:
        step(arguments(1))


@on_ranks(2, 4)
def every_load():
    for exchange in EXCHANGES:
        experts.check_every_load(exchange=exchange, scale=20 if HAS_GPU else 1, **USUAL)
        experts.check([SYMMETRIC.max_tokens] * dist.get_world_size(), exchange=exchange, **USUAL)


@on_ranks(2, 4)
def buffers_are_reused():
    for exchange in EXCHANGES:
        experts.check_reuse(exchange=exchange, **USUAL)


@on_ranks(2, 4, needs_gpu=True)
def a_graph_replays_without_the_host():
    torch.manual_seed(dist.get_rank())
    given, stream, graph = arguments(200), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(given)
        torch.cuda.set_sync_debug_mode("error")
        step(given)
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        captured = step(given)
    for _ in range(3):
        fresh = arguments(200)
        with torch.no_grad():
            torch._foreach_copy_(given, fresh)
        graph.replay()
        assert all(map(torch.equal, captured, step(fresh)))


@on_ranks(2)
def every_form():
    for exchange in EXCHANGES[:2]:
        experts.check_every_form(WIDTHS if HAS_GPU else (64, 64), exchange=exchange, device=KERNEL_DEVICE)
    experts.check(experts.uneven(), exchange=SYMMETRIC, frozen=("x", "probs"), **USUAL)
    experts.check(experts.uneven(), exchange=SYMMETRIC, frozen=("x",), capacity=2, bias=True, **USUAL)
    experts.check(experts.uneven(), exchange=SYMMETRIC, activation=torch.tanh, bias=True, **USUAL)
    with torch.autograd.set_detect_anomaly(True):
        experts.check(experts.uneven(), exchange=SYMMETRIC, bias=True, **USUAL)


@on_ranks(2)
def fp16_terms():
    for exchange in EXCHANGES[:2]:
        experts.check_fp16_terms(KERNEL_DEVICE, exchange=exchange)


@on_ranks(2)
def compiled():
    """The graph of a rank without tokens has no use for the exchange, and must keep it."""
    layer = torch.compile(parallel.experts, fullgraph=True, dynamic=False)
    with generated_code() as codes:
        experts.check([9, 0], layer, exchange=SYMMETRIC, **USUAL)
    calls = [[code.count(f"_symmetric_{way}.default(") for way in ("dispatch", "spread", "combine")] for code in codes]
    assert calls == [[1, 0, 1], [0, 1, 1]] and not any(".item()" in code for code in codes)


@on_ranks(2)
def compiled_exchanges_keep_their_order():
    """The first result is needed last, so left to itself Inductor would delay that exchange."""

    def two(x, ids, probs):
        shape = dist.group.WORLD.group_name, 2, E // 2, SYMMETRIC.max_tokens
        first, second = (torch.ops.moe._symmetric_dispatch(x, ids, probs, *shape, slots) for slots in (40, 50))
        sent = second[0], None, second[3], None, None
        return torch.ops.moe._symmetric_combine(*sent, ids, *shape, x.dtype)[0], first

    with generated_code() as codes, torch.no_grad():
        torch.compile(two, fullgraph=True)(*arguments(5)[:3])
    calls = re.findall(r"= torch.ops.moe._symmetric_\w+.default\(.*, ([\w.]+)\)", codes[0])
    assert calls == ["40", "50", "torch.bfloat16"]


@on_ranks(2, needs_gpu=True)
def compiled_into_cuda_graphs():
    layer = torch.compile(parallel.experts, fullgraph=True, dynamic=False, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        experts.check([9, 5], layer, exchange=parallel.Symmetric(max_tokens=512), **USUAL)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@on_ranks(2)
def under_fsdp():
    module, single = modules.fully_sharded(2, torch.bfloat16, device=KERNEL_DEVICE, exchange=SYMMETRIC)
    modules.check_step(module, single, [7, 12], dtype=torch.bfloat16, device=KERNEL_DEVICE)


@on_ranks(2, 4)
def a_later_batch_that_is_too_large_raises_everywhere():
    """On a GPU the assertion ends the process's use of it, so this comes last, after a step that loads the kernels."""
    most, error, words = SYMMETRIC.max_tokens, RuntimeError, "assert" if HAS_GPU else "exceeds the symmetric"
    if dist.get_world_size() == 4:
        x, ids, *rest = arguments(4)
        given, exchange = (x, ids * 0, *rest), parallel.Symmetric(max_tokens=most, max_slots=16 * K - 1)
        step((x, ids * 0 - 1, *rest), exchange)
    else:
        given, exchange = arguments(most + dist.get_rank()), SYMMETRIC
        step(arguments(most))
        error, words = (ValueError, f"a rank has {most + 1} tokens") if dist.get_rank() else (error, words)
    with pytest.raises(error, match=words):
        step(given, exchange)[0].cpu()


def _mapped(directory, size, group, device):
    files = [str(directory / f"{size}-{rank}") for rank in range(group.size())]
    own = torch.from_file(files[group.rank()], shared=True, size=size, dtype=torch.uint8).fill_(0xFF)
    dist.barrier(group)
    every = [torch.from_file(file, shared=True, size=size, dtype=torch.uint8) for file in files]
    buffer = buffers.Buffer(every[group.rank()], [each.data_ptr() for each in every], group.rank(), dist.barrier)
    buffer.mappings = own, every
    return buffer


def serve(rank, ranks, directory, names):
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    # NCCL refuses two ranks of one host on one card.
    os.environ.update(LOOPBACK, NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    group = dict(store=dist.FileStore(str(directory / "store"), ranks), rank=rank, world_size=ranks)
    group |= dict(backend="nccl", device_id=torch.device("cuda", 0)) if HAS_GPU else dict(backend="gloo")
    dist.init_process_group(**group, timeout=datetime.timedelta(seconds=SECONDS / 2))
    launched = set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(launches.watching_launches(lambda launch: launched.add(launch.name)))
        if not HAS_GPU:
            stack.enter_context(mock.patch.object(buffers, "allocate", functools.partial(_mapped, directory)))
        for name in names:
            start = time.monotonic()
            torch.manual_seed(0)
            # The interpreter is slow, so it gets the products too only where their rows go straight to the peers.
            with running_on("triton" if HAS_GPU or name in WHOLLY_INTERPRETED else "plain", check=False):
                CHECKS[name][0]()
            print(f"rank {rank} of {ranks} passed {name} in {time.monotonic() - start:.1f} s", flush=True)
    assert launched >= {"send", "collect", "return", "sum", "agree"}
    # After the assertion, an orderly end would fail on the card.
    group["store"].set(f"done{rank}", "")
    group["store"].wait([f"done{each}" for each in range(ranks)])
    os._exit(0)


def main(ranks, directory, names):
    names = names or [name for name, (_, sizes) in CHECKS.items() if ranks in sizes]
    method = "spawn" if HAS_GPU else "fork"
    torch.multiprocessing.start_processes(serve, (ranks, directory, names), ranks, start_method=method)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
