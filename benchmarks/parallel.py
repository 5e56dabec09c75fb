"""Expert parallelism: one rank's own work on one card, and the exchanges between several.

torchrun --standalone --nproc-per-node 8 -m benchmarks.parallel
"""

import argparse
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import moe_ops
from moe_ops import parallel
from moe_ops._ops.parallel import buffers, collectives

from . import report
from .shapes import LAYERS, Layer, Row
from .timing import Work, compare_ms, wall_ms


def _inputs(layer: Layer, share: int, device: str = "cuda") -> list[Tensor]:
    shapes = (layer.T, layer.H), (share, 2 * layer.I, layer.H), (share, layer.H, layer.I)
    x, *weights = (torch.randn(each, device=device, dtype=torch.bfloat16) for each in shapes)
    probs, ids = torch.randn(layer.T, layer.E, device=device).softmax(1).topk(layer.k)
    weights = [each.mul_(each.shape[2] ** -0.5).requires_grad_() for each in weights]
    return [x.requires_grad_(), ids, probs.requires_grad_(), *weights]


def _step(function: Callable[..., Tensor], inputs: list[Tensor], **options: Any) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        y = function(*inputs, **options)
        return [y.detach(), *torch.autograd.grad(y, [inputs[0], *inputs[2:]], inputs[0].detach())]

    return step


@contextlib.contextmanager
def _without_peers(layer: Layer, ranks: int, ids: Tensor) -> Iterator[None]:
    """This process as the first of `ranks`. From each peer comes what was sent to it, for this rank's experts."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    share, own = layer.E // ranks, {}

    def loop_back(rows: Tensor, received: list[int], sent: list[int], name: str) -> Tensor:
        if rows.shape[1] != 2 * layer.k or rows.dtype != torch.float32 or not torch.is_grad_enabled():
            return rows.detach()
        if "choices" not in own:
            sender = torch.arange(ranks).repeat_interleave(torch.tensor(sent)).to(rows.device)
            own["choices"] = rows.clone()
            own["choices"][:, 0::2] -= share * sender.unsqueeze(1)
        return own["choices"].detach()

    def allocate(size: int, group: Any, device: torch.device) -> buffers.Buffer:
        # A rank writes only its own part of a peer's inbox, so the peers' buffers can overlap.
        part = layer.T * layer.H * 2
        memory = torch.ones(2 * size + part, dtype=torch.uint8, device=device)
        addresses = [0, *(size + peer * part for peer in range(ranks - 1))]
        buffer = buffers.Buffer(memory[:size], addresses, 0, lambda: None)
        rows, received, probs, _ = buffer.inbox(buffers.Layout(ranks, layer.T, layer.H, layer.k, *dtypes))
        received.copy_(torch.cat([torch.where(ids // share == peer, ids % share, -1) for peer in range(ranks)]))
        rows.normal_(), probs.fill_(1 / layer.k)
        return buffer

    dtypes = torch.bfloat16, torch.float32
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with (
        mock.patch.object(collectives, "_functional", SimpleNamespace(all_to_all_single=loop_back, wait_tensor=_same)),
        mock.patch.object(buffers, "allocate", allocate),
        mock.patch.object(buffers, "_from_all", lambda value, group: [value]),
        mock.patch.object(torch, "_assert_async", lambda fits, message: torch.empty_like(fits).copy_(fits)),
    ):
        yield
    dist.destroy_process_group()


def _same(rows: Tensor) -> Tensor:
    return rows


@contextlib.contextmanager
def local_works(layer: Layer, ranks: int, max_slots: int | None) -> Iterator[dict[str, Work]]:
    share = layer.E // ranks
    inputs, whole = _inputs(layer, share), _inputs(layer, layer.E)
    x, ids, probs, *weights = inputs
    tokens = torch.cat([(ids // share == peer).any(1).nonzero() for peer in range(ranks)])[:, 0]
    senders = torch.cat([torch.full((int((ids // share == p).any(1).sum()),), p) for p in range(ranks)]).cuda()
    arrived = x[tokens].detach().requires_grad_(), ids[tokens] - share * senders.unsqueeze(1)
    across = functools.partial(_step, parallel.experts, inputs, num_experts=layer.E)
    with _without_peers(layer, ranks, ids):
        yield {
            "experts on its own tokens": _step(moe_ops.experts, whole),
            "experts on the same rows": _step(
                moe_ops.experts, [*arrived, probs[tokens].detach().requires_grad_(), *weights]
            ),
            "all-to-all": across(),
            "symmetric": across(exchange=parallel.Symmetric(max_tokens=layer.T, max_slots=max_slots)),
        }


def local(tokens: int, ranks: int, max_slots: int | None) -> Iterator[Row]:
    """Packing, products and combining, with local buffers in the place of the peers'."""
    with local_works(LAYERS["qwen3-30b"]._replace(T=tokens), ranks, max_slots) as works:
        if ranks > 8:  # more than one host holds
            del works["symmetric"]
        times = {"symmetric": None} | compare_ms(works)
    yield {"table": "One rank's own work, step in ms", "ranks": ranks, "tokens": tokens, "max_slots": max_slots} | times


JOBS = {
    "parallel/8-ranks": functools.partial(local, 16384, 8, 2 * 16384 * 8),
    "parallel/any-routing": functools.partial(local, 8192, 8, None),
    "parallel/64-ranks": functools.partial(local, 16384, 64, None),
}


def across_cards(layer: Layer, device: str, steps: int) -> Iterator[Row]:
    """Every rank takes the same number of steps, and the slowest one's time counts."""
    torch.manual_seed(dist.get_rank())
    inputs, expected = _inputs(layer, layer.E // dist.get_world_size(), device), None
    for exchange, fp8 in [
        *((parallel.AllToAll(chunks=chunks), None) for chunks in (1, 2, 4)),
        (parallel.AllToAll(), "block"),
        (parallel.Symmetric(max_tokens=layer.T, max_slots=2 * layer.T * layer.k), None),
    ]:
        step = _step(parallel.experts, inputs, num_experts=layer.E, exchange=exchange, fp8=fp8)
        row = {"table": f"{dist.get_world_size()} ranks, {layer}", "exchange": str(exchange), "fp8": fp8}
        try:
            results = step()
        except RuntimeError as error:
            if "symmetric memory is unavailable" not in str(error):
                raise
            yield row | {"step ms": "unavailable", "difference from the first": None}
            continue
        expected = expected or results
        error = max(float((a - b).float().norm() / b.float().norm()) for a, b in zip(results, expected, strict=True))
        wall_ms(step, steps)
        worst = torch.tensor([wall_ms(step, steps), error], device=device)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        yield row | dict(zip(("step ms", "difference from the first"), worst.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=LAYERS, default="qwen3-30b")
    parser.add_argument("--tokens", type=int, help="on each rank (default: the shape's)")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if "RANK" not in os.environ or not torch.cuda.is_available():
        parser.error("start this with torchrun, on CUDA devices")
    layer = LAYERS[options.shape]
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rows = list(across_cards(layer._replace(T=options.tokens or layer.T), "cuda", options.steps))
    if dist.get_rank() == 0:
        print(torch.cuda.get_device_name(), report.tables(rows), sep="\n\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
