"""A real checkpoint's loss: with its experts in each quantised format, and while it is tuned, stock and optimised.

    python -m benchmarks.quality formats
    python -m benchmarks.quality tuning [--ragged] [--compile]

The text is Python's reference manual, as `pydoc` holds it. It runs on the GPU if there is one.
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_ops.integrations.transformers import load_packed, optimize

from .quantized import FORMATS
from .report import tables
from .shapes import Row

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOADING = {"dtype": torch.bfloat16, "device_map": DEVICE}
# The curves agree if their means over each ten steps are this close, as a share of the stock loss.
WINDOW, TOLERANCE = 10, 0.02


def sequences(name: str, count: int, length: int) -> Tensor:
    """Different passages, from all over the text."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False).input_ids)
    passages = tokens.unfold(0, length, length)
    if len(passages) < count:
        raise SystemExit(f"the text has {len(passages)} sequences of {length} tokens, and {count} are needed")
    return passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))[:count]].to(DEVICE)


def _weights_of_experts(model: Any) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if ".experts." in name and "bias" not in name}


def _divergence(logits: Tensor, reference: Tensor) -> Tensor:
    ours, theirs = logits.float().log_softmax(1), reference.float().log_softmax(1)
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)


@torch.no_grad()
def formats(name: str, tokens: Tensor) -> Iterator[Row]:
    """The first row is stock transformers."""
    reference = None
    for format in ("bf16", *FORMATS):
        if format == "bf16":
            model = AutoModelForCausalLM.from_pretrained(name, **LOADING)
        else:
            model = load_packed(name, quantize=format, **LOADING)
        logits = model(tokens, use_cache=False).logits[:, :-1]
        reference = logits if reference is None else reference
        loss = torch.stack([F.cross_entropy(each.float(), row[1:]) for each, row in zip(logits, tokens, strict=True)])
        divergence = torch.stack([_divergence(*pair) for pair in zip(logits, reference, strict=True)])
        yield {
            "table": f"{name} on {tokens.numel():,} tokens ({DEVICE})",
            "experts": format,
            "MiB": sum(each.nbytes for each in _weights_of_experts(model).values()) / 2**20,
            "loss": f"{loss.mean():.3f}",
            "KL from bf16": f"{divergence.mean():.4f}",
        }


def inputs_of(tokens: Tensor, is_ragged: bool) -> list[dict[str, Any]]:
    """Each step's arguments, from `[steps, batch, length]`. A ragged sequence keeps between a quarter and all."""
    if not is_ragged:
        return [dict(input_ids=each, labels=each, use_cache=False) for each in tokens]
    length = tokens.shape[2]
    kept = torch.randint(max(length // 4, 2), length + 1, tokens.shape[:2], generator=torch.Generator().manual_seed(0))
    masks = (torch.arange(length) < kept[..., None]).to(tokens.device)
    return [
        dict(input_ids=each, attention_mask=mask.long(), labels=each.masked_fill(~mask, -100), use_cache=False)
        for each, mask in zip(tokens, masks, strict=True)
    ]


def loss_curve(name: str, batches: list[dict[str, Any]], layers: int | None, options: dict[str, bool] | None) -> Tensor:
    """LoRA on the experts of the last `layers` layers, from the same first values on both sides."""
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(name, **LOADING)
    if options is not None:
        report = optimize(model, **options)
        if not all(entry.optimized for entry in report.entries):
            raise SystemExit(str(report))
    targets = list(_weights_of_experts(model))[-2 * layers if layers else 0 :]
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets)).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-4, fused=True)
    losses = []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def tuning(name: str, batches: list[dict[str, Any]], layers: int | None, compile: bool = False) -> bool:
    """Prints both curves, beside the untuned model's loss on the same batches, and says whether they agree."""
    stock, ours = (loss_curve(name, batches, layers, options) for options in (None, {"compile": compile}))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(name, **LOADING)
        untuned = [model(**each).loss for each in batches]
    rows, agree = [], True
    for start in range(0, len(batches), WINDOW):
        means = [float(each[start : start + WINDOW].mean()) for each in (torch.stack(untuned), stock, ours)]
        agree &= abs(means[2] - means[1]) <= TOLERANCE * means[1]
        rows.append(
            {
                "table": f"{name}, {batches[0]['input_ids'].numel():,} positions a step ({DEVICE})",
                "steps": f"{start + 1} to {min(start + WINDOW, len(batches))}",
                **{side: f"{mean:.3f}" for side, mean in zip(("untuned", "stock", "optimised"), means, strict=True)},
                "largest gap in a step": f"{(ours - stock)[start : start + WINDOW].abs().max():.3f}",
            }
        )
    print(tables(rows))
    return agree


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.quality", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=("formats", "tuning"))
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--batch", type=int, help="sequences (default: 8 for formats, 2 a step for tuning)")
    parser.add_argument("--context", type=int, default=512, help="tokens per sequence")
    parser.add_argument("--steps", type=int, default=50, help="of tuning")
    parser.add_argument("--layers", type=int, help="tune only so many of the last layers")
    parser.add_argument("--ragged", action="store_true", help="tune on padded sequences of many lengths")
    parser.add_argument("--compile", action="store_true", help="tune with optimize(compile=True)")
    options = parser.parse_args(arguments)
    sizes = (options.batch, options.steps, options.layers, options.context - 1)
    if any(size is not None and size < 1 for size in sizes):
        parser.error("--batch, --steps and --layers must be at least 1, and --context at least 2")
    if options.job == "formats":
        print(tables(list(formats(options.model, sequences(options.model, options.batch or 8, options.context)))))
        return
    tokens = sequences(options.model, options.steps * (options.batch or 2), options.context)
    batches = inputs_of(tokens.unflatten(0, (options.steps, -1)), options.ragged)
    if not tuning(options.model, batches, options.layers, options.compile):
        raise SystemExit(f"the curves differ by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
