"""Train a small Mixture-of-Experts language model on the bytes of a text, compiled as one graph.

    python examples/train_moe.py                      # on Python's own reference manual
    python examples/train_moe.py --text book.txt
    python examples/train_moe.py --fp8 block
    python examples/train_moe.py --plain              # the same weights and batches, without moe_ops

Sizes: B sequences, S positions, T = B * S tokens, H hidden, I intermediate, E experts, k experts per token.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import moe_ops

VOCABULARY = 256
HEAD_WIDTH = 32
TOP_K = 2
BALANCE_WEIGHT = 0.01
SIZES = {
    "cuda": {"steps": 300, "batch": 32, "context": 256, "layers": 2, "width": 256, "experts": 16},
    "cpu": {"steps": 300, "batch": 16, "context": 64, "layers": 2, "width": 128, "experts": 8},
}


def plain_experts(x: Tensor, expert_ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """What `moe_ops.experts` computes, as a loop over the experts."""
    y = torch.zeros_like(x)
    for expert, (up_weight, down_weight) in enumerate(zip(w_up, w_down, strict=True)):
        token, choice = torch.where(expert_ids == expert)
        gate, up = F.linear(x[token], up_weight).chunk(2, dim=-1)
        y = y.index_add(0, token, F.linear(F.silu(gate) * up, down_weight) * probs[token, choice, None])
    return y


class SparseMLP(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        E, H, I = options.experts, options.width, options.width
        self.plain, self.fp8 = options.plain, options.fp8
        self.router = nn.Linear(H, E, bias=False)
        self.w_up = nn.Parameter(torch.randn(E, 2 * I, H) * 0.02)
        self.w_down = nn.Parameter(torch.randn(E, H, I) * 0.02)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output `[T, H]`, and a loss that is least when the experts share the tokens evenly."""
        with torch.autocast(x.device.type, enabled=False):  # bf16 scores would often tie
            scores = self.router(x.float()).softmax(dim=-1)
        probs, expert_ids = scores.topk(TOP_K)
        if self.plain:
            y = plain_experts(x, expert_ids, probs, self.w_up, self.w_down)
        else:
            y = moe_ops.experts(x, expert_ids, probs, self.w_up, self.w_down, fp8=self.fp8)
        share = torch.zeros_like(scores).scatter(1, expert_ids, 1 / TOP_K).mean(dim=0)
        return y, len(share) * (share * scores.mean(dim=0)).sum()


def rotate(heads: Tensor) -> Tensor:
    """Rotary positions, on `[B, heads, S, HEAD_WIDTH]`."""
    speeds = 1000 ** -(torch.arange(0, HEAD_WIDTH, 2, device=heads.device) / HEAD_WIDTH)
    angles = torch.arange(heads.shape[2], device=heads.device)[:, None] * speeds
    a, b = heads.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(heads.dtype)


class Block(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        H = options.width
        self.attention_norm, self.mlp_norm = nn.RMSNorm(H), nn.RMSNorm(H)
        self.qkv, self.out = nn.Linear(H, 3 * H, bias=False), nn.Linear(H, H, bias=False)
        self.mlp = SparseMLP(options)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        B, S, H = x.shape
        q, k, v = self.qkv(self.attention_norm(x)).view(B, S, 3, -1, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(B, S, H))
        y, imbalance = self.mlp(self.mlp_norm(x).view(B * S, H))
        return x + y.view(B, S, H), imbalance


class LanguageModel(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        H = options.width
        self.plain = options.plain
        self.embedding = nn.Parameter(torch.randn(VOCABULARY, H) * 0.1)
        self.blocks = nn.ModuleList(Block(options) for _ in range(options.layers))
        self.norm = nn.RMSNorm(H)
        self.head = nn.Parameter(torch.randn(VOCABULARY, H) * 0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy of the next byte, and the routers' mean imbalance."""
        x = F.embedding(tokens, self.embedding)
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        x = self.norm(x)
        if self.plain:
            loss = F.cross_entropy(F.linear(x, self.head).flatten(0, 1).float(), targets.flatten())
        else:
            loss = moe_ops.linear_cross_entropy(x, self.head, targets)
        return loss, torch.stack(imbalances).mean()


def peak_mib(device: torch.device) -> float:
    """Of the GPU's tensors, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def train(options: argparse.Namespace, text: bytes) -> list[float]:
    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    # Weights and batches are drawn on the CPU, so that a seed means the same run on every device.
    torch.manual_seed(options.seed)
    model = LanguageModel(options).to(device)
    starts = torch.randint(len(text) - options.context, (options.steps, options.batch, 1)).to(device)
    window = torch.arange(options.context, device=device)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 0.1 + 2 * (1 - step / options.steps))
    )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameters / 1e6:.1f}M parameters, {len(text):,} bytes of text, on {device}")
    forward = model
    if not options.plain:  # the plain loop's shapes depend on the routing, so it cannot be one graph
        print("The first step compiles the model.")
        forward = torch.compile(model, fullgraph=True, backend=options.backend)

    losses = torch.empty(options.steps, device=device)
    started = warm = time.perf_counter()
    status = ""
    progress = tqdm(range(options.steps), unit="step")
    for step in progress:
        places = starts[step] + window
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):  # the weights stay fp32
            loss, imbalance = forward(data[places].long(), data[places + 1].long())
        (loss + BALANCE_WEIGHT * imbalance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses[step] = loss.detach()

        # Reading a loss waits for the GPU, so only every tenth step does.
        if step % 10 == 0 or step == options.steps - 1:
            recent = losses[max(step - 9, 0) : step + 1].mean().item()
            if step == 0:
                warm = time.perf_counter()
            speed = step * places.numel() / (time.perf_counter() - warm) if step else 0
            status = f"loss {recent:.3f}, {speed:,.0f} tokens/s, peak {peak_mib(device):,.0f} MiB"
            progress.set_postfix_str(status)
    print(f"{status}; {time.perf_counter() - started:.0f} s, of which {warm - started:.0f} s in the first step")
    return losses.tolist()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's reference manual)")
    parser.add_argument("--seed", type=int, default=0, help="decides the initial weights and the batches")
    parser.add_argument("--lr", type=float, default=1e-3, help="the peak learning rate (default: %(default)s)")
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument("--fp8", choices=["tensor", "row", "block"], help="run the experts' products in fp8")
    variant.add_argument("--plain", action="store_true", help="use plain, uncompiled PyTorch instead of moe_ops")
    parser.add_argument("--losses", type=Path, metavar="FILE", help="write each step's loss, as a JSON list")
    parser.add_argument("--device", choices=list(SIZES), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="inductor", help="for torch.compile; aot_eager needs no C++ compiler")
    for name, size in SIZES["cuda"].items():
        parser.add_argument(f"--{name}", type=int, help=f"default: {size} on a GPU, {SIZES['cpu'][name]} on the CPU")
    options = parser.parse_args(arguments)

    for name, size in SIZES[options.device].items():
        least = TOP_K if name == "experts" else 1
        if getattr(options, name) is None:
            setattr(options, name, size)
        elif getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(options, name)}")
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, got {options.width}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(text) <= options.context:
        parser.error(f"--text must be longer than the context of {options.context} bytes, got {len(text)}")

    losses = train(options, text)
    if options.losses:
        options.losses.write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main()
