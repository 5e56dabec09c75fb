"""Train a small Mixture-of-Experts language model with expert parallelism and FSDP2.

    torchrun --standalone --nproc-per-node 4 examples/train_expert_parallel.py --expert-ranks 2 --checkpoint run

It uses NCCL on GPUs and gloo on the CPU. Run again, on any number of ranks, it resumes from the checkpoint.
The data is synthetic: each sequence counts upwards with a step of its own.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import moe_ops
from moe_ops.parallel import ExpertParallel

VOCABULARY, HEADS = 64, 4


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(args.hidden), nn.RMSNorm(args.hidden)
        self.qkv = nn.Linear(args.hidden, 3 * args.hidden, bias=False)
        self.projection = nn.Linear(args.hidden, args.hidden, bias=False)
        self.moe = moe_ops.nn.MoE(
            args.hidden, args.hidden, args.experts, top_k=2, renormalize=True, balance_loss=args.balance_loss
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.projection(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y, aux_loss, _ = self.moe(self.moe_norm(x))
        return x + y, aux_loss


class Model(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, args.hidden)
        self.blocks = nn.ModuleList(Block(args) for _ in range(args.layers))
        self.norm = nn.RMSNorm(args.hidden)
        self.head = moe_ops.nn.LinearCrossEntropyLoss(args.hidden, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x, aux_losses = self.embedding(tokens[:, :-1]), []
        for block in self.blocks:
            x, aux_loss = block(x)
            aux_losses.append(aux_loss)
        return self.head(self.norm(x), tokens[:, 1:]) + sum(aux_losses)


def shard(model: Model, args: argparse.Namespace) -> None:
    """Experts are split over "ep", and each share again over "dp". Everything else is split over all ranks."""
    ranks = dist.get_world_size()
    everyone = init_device_mesh(args.device, (ranks,))
    expert_ranks = args.expert_ranks or ranks
    mesh = init_device_mesh(args.device, (ranks // expert_ranks, expert_ranks), mesh_dim_names=("dp", "ep"))
    policy = MixedPrecisionPolicy(getattr(torch, args.dtype), reduce_dtype=torch.float32)
    for block in model.blocks:
        parallelize_module(block.moe, mesh["ep"], ExpertParallel(exchange=args.exchange))
        if args.compile:
            # FSDP's hooks must stay outside the graph, and on torch 2.11 the experts have their own.
            part = block if torch.__version__ >= "2.12" else block.moe.experts
            part.forward = torch.compile(part.forward, fullgraph=True)
        moe_ops.parallel.fully_shard(block, mesh=everyone, expert_mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=everyone, mp_policy=policy)


def batch(step: int, args: argparse.Namespace) -> Tensor:
    """This rank's part of a batch that is the same on any number of ranks."""
    generator = torch.Generator().manual_seed(step)
    start = torch.randint(VOCABULARY, (args.batch, 1), generator=generator)
    stride = torch.randint(1, 4, (args.batch, 1), generator=generator)
    tokens = (start + stride * torch.arange(args.length + 1)) % VOCABULARY
    return tokens.chunk(dist.get_world_size())[dist.get_rank()].to(args.device)


def clip_gradients(groups: list[list[nn.Parameter]], max_norm: float) -> Tensor:
    """`clip_grad_norm_`, for groups of parameters that lie on different meshes."""
    norms = [nn.utils.get_total_norm([each.grad for each in group]).full_tensor() for group in groups]
    total = torch.stack(norms).norm()
    for group in groups:
        nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total


def train(args: argparse.Namespace) -> dict[int, tuple[float, float]]:
    """Returns the loss and the gradient's norm at each step."""
    ranks = dist.get_world_size()
    if args.batch % ranks or ranks % (args.expert_ranks or ranks):
        raise SystemExit(f"--batch must be a multiple of the {ranks} ranks, and --expert-ranks must divide them")
    torch.manual_seed(0)
    model = Model(args).to(args.device)
    shard(model, args)
    groups = [
        [parameter for name, parameter in model.named_parameters() if (".experts." in name) == is_expert]
        for is_expert in (False, True)
    ]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=3e-3)

    def state(step: int) -> dict:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        return {"model": model_state, "optimizer": optimizer_state, "step": step}

    done = 0
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        saved = state(0)
        dcp.load(saved, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["step"]

    history = {}
    for step in range(done + 1, args.steps + 1):
        loss = model(batch(step, args))
        loss.backward()
        norm = clip_gradients(groups, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        history[step] = mean.item(), norm.item()
        if dist.get_rank() == 0 and (step in (done + 1, args.steps) or step % 10 == 0):
            print(f"step {step:4}  loss {mean:.4f}  gradient norm {norm:.4f}", flush=True)
    if args.checkpoint and history:
        dcp.save(state(args.steps), checkpoint_id=args.checkpoint)
    return history


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50, help="the step to stop after")
    parser.add_argument("--checkpoint", type=Path, help="a directory to resume from, if it is there, and to save to")
    parser.add_argument("--expert-ranks", type=int, help="the ranks that share the experts (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--compile", action="store_true", help="compile each block, with its exchange")
    parser.add_argument("--exchange", choices=["all_to_all", "symmetric"], default="all_to_all")
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--balance-loss", type=float, default=0.01)
    return parser.parse_args(argv)


def main() -> None:
    args = parse()
    if "RANK" not in os.environ:
        raise SystemExit("start this with torchrun; see --help")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    try:
        train(args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
