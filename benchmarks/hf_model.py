"""A compiled training step of a few full-width Qwen3-30B-A3B layers: stock transformers against moe_ops.

    python -m benchmarks.hf_model [--layers 2] [--masked] [--json FILE]

Stock is transformers' `grouped_mm` experts and its own loss; ours is the same model after `optimize`. Both have the
same random bf16 weights, the real vocabulary and sdpa attention. A step is a forward and a backward pass, timed on the
wall clock. Its peak memory counts activations and gradients, but not the weights.

Compiled stock attention always has a mask, which `optimize` leaves out where a call passes none. `--masked` passes one,
so that attention is the same on both sides.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from moe_ops.integrations.transformers import optimize

from .timing import compare_ms, peak_mib

VARIANTS = ("stock", "ours")
FULL = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
# Relative. In bf16 a few tokens with near-tied scores go to other experts, which the gradient shows.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 0.25


class Variant:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        sizes = TINY if options.tiny else FULL
        config = transformers.Qwen3MoeConfig(
            **sizes, num_hidden_layers=options.layers, norm_topk_prob=True, use_cache=False
        )
        torch.manual_seed(0)
        with torch.device(options.device):
            self.model = model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="sdpa", experts_implementation="grouped_mm"
            ).train()
            self.tokens = torch.randint(config.vocab_size, (options.batch, options.sequence))
        if name == "ours":
            report = optimize(model)
            if not all(entry.optimized for entry in report.entries):
                raise SystemExit(f"Some of the model stays stock.\n{report}")
        mask = torch.ones_like(self.tokens) if options.masked else None
        # Only the loss leaves the graph, so the compiler is free to drop stock's logits early.
        self.loss = torch.compile(
            lambda tokens: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss,
            fullgraph=True,
            dynamic=False,
            backend=options.backend,
        )

    def step(self) -> tuple[Tensor, Tensor]:
        """The loss, and the gradient of the first layer's experts, which has passed through all that differs."""
        loss = self.loss(self.tokens)
        loss.backward()
        gradient = self.model.model.layers[0].mlp.experts.gate_up_proj.grad
        self.model.zero_grad()
        return loss.detach(), gradient


def measure(variants: dict[str, Variant], on_gpu: bool) -> dict[str, dict[str, Any]]:
    if on_gpu:
        times = compare_ms({name: variant.step for name, variant in variants.items()}, runs=8)
        return {name: {"ms": times[name], "peak_mib": peak_mib(variant.step)} for name, variant in variants.items()}
    figures: dict[str, dict[str, Any]] = {}
    for name, variant in variants.items():
        start = time.perf_counter()
        variant.step()
        figures[name] = {"ms": 1e3 * (time.perf_counter() - start), "peak_mib": None}
    return figures


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--sequence", type=int, help="default: 4096, or 16 with --tiny")
    parser.add_argument("--masked", action="store_true", help="pass an attention mask, as a padded batch does")
    parser.add_argument("--tiny", action="store_true", help="a toy size that runs on the CPU too")
    parser.add_argument("--warm", choices=VARIANTS, help="only run one step of one variant, to fill the caches")
    parser.add_argument("--backend", default="inductor", help="for torch.compile")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    options = parser.parse_args(arguments)
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.device == "cpu" and not options.tiny:
        parser.error("the full size needs a GPU; pass --tiny to try the script without one")
    if options.sequence is None:
        options.sequence = 16 if options.tiny else 4096
    if min(options.layers, options.batch) < 1 or options.sequence < 2:
        parser.error("--layers and --batch must be at least 1, and --sequence at least 2")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    on_gpu = options.device == "cuda"
    variants, losses, gradients = {}, {}, {}
    for name in [options.warm] if options.warm else VARIANTS:
        start = time.perf_counter()
        variants[name] = Variant(name, options)
        loss, gradients[name] = variants[name].step()
        losses[name] = loss.item()
        print(f"{name}: loss {losses[name]:.5f}; the first step took {time.perf_counter() - start:.0f} s", flush=True)
    if options.warm:
        return

    stock, ours = (gradients.pop(name).float() for name in VARIANTS)
    gradient_error = float((ours - stock).norm() / stock.norm())
    loss_error = abs(losses["ours"] / losses["stock"] - 1)
    del stock, ours
    errors = f"the losses differ by {loss_error:.1e} and the experts' gradients by {gradient_error:.1e}"
    if not (loss_error <= LOSS_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE):
        raise SystemExit(f"The two models disagree: {errors}")

    figures = measure(variants, on_gpu)
    report = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "layers": options.layers,
        "tokens": options.batch * options.sequence,
        "masked": options.masked,
        "speedup": figures["stock"]["ms"] / figures["ours"]["ms"],
        "gradient_error": gradient_error,
        **{name: {"loss": losses[name], **figures[name]} for name in VARIANTS},
    }
    print("{device}, torch {torch}, transformers {transformers}: {layers} layers, {tokens} tokens".format(**report))
    print(f"{'':<8}{'step ms':>10}{'peak MiB':>10}")
    for name, figure in figures.items():
        print(f"{name:<8}{figure['ms']:>10.1f}{format(figure['peak_mib'], ',.0f') if on_gpu else '-':>10}")
    print(f"ours is {report['speedup']:.2f}x as fast; {errors}")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
