"""TRL's `SFTTrainer` with LoRA on Qwen3-30B-A3B's layers and head: stock, against `optimize` with `trl.enable`.

    python -m benchmarks.sft [--layers 48] [--batch 8] [--sequence 1024] [--steps 12]

All start from the same random weights and are timed on the same random batches. Only the length of the run, its
order, and what it prints and saves differ from TRL's defaults, so a step has eight sequences, bf16 autocast, the
routers' auxiliary loss, clipping and AdamW. Times are wall times of whole steps, and the peak includes the weights.

Ragged lengths are log-normal around 0.4 of the longest, and a third of each sequence is prompt. Stock then meets a new
length in most steps, as it does in the first thousands of a real run.
"""

import argparse
import contextlib
import functools
import gc
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from . import report, timing
from .shapes import Row

RANK = 16
# The first steps are logged and compared.
COMPARED = 3
# Each contender's options for `optimize`, if it is called, and for the trainer.
CONTENDERS: dict[str, tuple[dict[str, bool] | None, dict[str, Any]]] = {
    "stock": (None, {}),
    "stock, padding-free": (None, {"padding_free": True, "max_length": None}),
    "optimize": ({}, {}),
    "optimize, compile=True": ({"compile": True}, {}),
}
# Relative. In bf16 a few tokens with near-tied scores go to other experts, which the gradient's norm shows.
TOLERANCES = {"loss": 2e-3, "entropy": 2e-3, "grad_norm": 5e-2}


class Setup(NamedTuple):
    sizes: Mapping[str, int]
    layers: int = 8
    sequence: int = 512
    steps: int = 12
    device: str = "cuda"
    checkpointing: bool = True
    batch: int = 8
    is_ragged: bool = False
    # The steps that are not timed. A size of batch that first comes after them is captured within the time.
    warm_up: int = COMPARED
    # Batches of warm-up that this run leaves out. Stock has nothing to compile or capture.
    skipped: int = 0
    contenders: tuple[str, ...] = ("stock", "optimize")


class Run(NamedTuple):
    logs: list[dict[str, float]]
    ms: float
    first_step_s: float
    peak_mib: float | None
    parameters: int


def tokenizer() -> Any:
    """The data is already tokens, so the trainer reads only the special ones."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, unk_token="<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def _lengths(setup: Setup) -> list[int]:
    count = (setup.warm_up + setup.skipped + setup.steps) * setup.batch
    if not setup.is_ragged:
        return [setup.sequence] * count
    shares = 0.4 * (0.6 * torch.randn(count, generator=torch.Generator().manual_seed(0))).exp()
    return (shares * setup.sequence).long().clamp(3, setup.sequence).tolist()


def _timed_tokens(setup: Setup) -> float:
    """Of a step, without padding."""
    return sum(_lengths(setup)[-setup.steps * setup.batch :]) / setup.steps


def dataset(setup: Setup) -> Any:
    import datasets

    generator, parts = torch.Generator().manual_seed(0), 3 if setup.is_ragged else 2
    rows = [torch.randint(2, setup.sizes["vocab_size"], (n,), generator=generator).tolist() for n in _lengths(setup)]
    del rows[setup.warm_up * setup.batch : -setup.steps * setup.batch]
    labels = [[-100] * (len(row) // parts) + row[len(row) // parts :] for row in rows]
    return datasets.Dataset.from_dict({"input_ids": rows, "labels": labels})


def model_for(setup: Setup, options: dict[str, bool] | None) -> tuple[Any, Any]:
    """And the report of `optimize`, unless `options` is `None`."""
    import transformers

    from moe_ops.integrations.transformers import optimize

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**setup.sizes, num_hidden_layers=setup.layers, norm_topk_prob=True)
    with torch.device(setup.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    found = None if options is None else optimize(model, **options)
    if found is not None and not all(entry.optimized for entry in found.entries):
        raise AssertionError(f"some of the model stays stock\n{found}")
    return model, found


def lora_config() -> Any:
    import peft

    return peft.LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )


def options_for(setup: Setup, folder: str, **settings: Any) -> Any:
    import trl

    return trl.SFTConfig(
        folder,
        max_steps=setup.warm_up + setup.steps,
        per_device_train_batch_size=setup.batch,
        use_cpu=setup.device == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        train_sampling_strategy="sequential",
        **({} if setup.checkpointing else {"gradient_checkpointing": False}),
        **({"max_length": setup.sequence} | settings),
    )


def trainer_for(setup: Setup, model: Any, folder: str, **settings: Any) -> Any:
    import trl

    torch.manual_seed(0)
    options = options_for(setup, folder, **settings)
    return trl.SFTTrainer(
        model, args=options, train_dataset=dataset(setup), processing_class=tokenizer(), peft_config=lora_config()
    )


def timed(setup: Setup, trainer: Any) -> Run:
    import transformers

    on_gpu, times = setup.device == "cuda", {}

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
            control.should_log |= state.global_step <= COMPARED
            if state.global_step in (1, setup.warm_up, state.max_steps):
                if on_gpu:
                    torch.cuda.synchronize()
                times[state.global_step] = time.perf_counter()
            if on_gpu and state.global_step == setup.warm_up:
                torch.cuda.reset_peak_memory_stats()

    trainer.add_callback(Clock())
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    ms = 1e3 * (times[setup.warm_up + setup.steps] - times[setup.warm_up]) / setup.steps
    trained = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
    return Run(trainer.state.log_history[:COMPARED], ms, times[1] - start, peak, trained)


def train(setup: Setup, contender: str) -> Run:
    from moe_ops.integrations import trl

    options, settings = CONTENDERS[contender]
    if options is None:
        setup = setup._replace(warm_up=COMPARED, skipped=setup.warm_up - COMPARED)
    gc.collect()  # a trainer holds its model in cycles
    with contextlib.ExitStack() as stack:
        if options is not None:
            stack.callback(trl.disable)
            if not trl.enable():
                raise AssertionError("TRL keeps its own head")
        model, found = model_for(setup, options)
        run = timed(setup, trainer_for(setup, model, stack.enter_context(tempfile.TemporaryDirectory()), **settings))
    if setup.device == "cuda" and found is not None and found.declined:
        raise AssertionError(f"some steps ran without graphs\n{found}")
    return run


def check_logs(name: str, runs: Mapping[str, Run], baseline: str) -> None:
    expected = [log[name] for log in runs[baseline].logs]
    for label, run in runs.items():
        found = [log[name] for log in run.logs]
        if not all(abs(one - other) <= TOLERANCES[name] * other for one, other in zip(found, expected, strict=True)):
            raise AssertionError(f"the first steps' {name} is {found} with {label}, and {expected} with {baseline}")


def figures(setup: Setup, run: Run, baseline: Run) -> Row:
    return {
        "ms": run.ms,
        "tokens per second": 1e3 * _timed_tokens(setup) / run.ms,
        "speed-up": baseline.ms / run.ms,
        "peak MiB": run.peak_mib,
        "first step s": run.first_step_s,
    }


def compare(setup: Setup) -> Iterator[Row]:
    setup = setup._replace(steps=1) if timing.single_run else setup
    # The last contender goes first, so that its first step finds nothing compiled by another.
    runs = {contender: train(setup, contender) for contender in reversed(setup.contenders)}
    gc.collect()
    for name in TOLERANCES:
        check_logs(name, runs, "stock")
    batches = f"{setup.batch} x up to {setup.sequence}" if setup.is_ragged else f"{_timed_tokens(setup):.0f}"
    for label, run in reversed(runs.items()):
        yield {
            "table": f"TRL's SFTTrainer with LoRA, {setup.layers} layers, {batches} tokens a step",
            "checkpointing": "on" if setup.checkpointing else "off",
            "contender": label,
            **figures(setup, run, runs["stock"]),
            "first loss": f"{run.logs[0]['loss']:.4f}",
            "first gradient norm": f"{run.logs[0]['grad_norm']:.4f}",
        }


def qwen3_30b(**options: Any) -> Iterator[Row]:
    from .hf_model import FULL

    return compare(Setup(FULL, **options))


def ragged(batch: int, sequence: int, layers: int = 48, steps: int = 12) -> Iterator[Row]:
    """All 48 layers need a card of 80 GB."""
    contenders = tuple(name for name in CONTENDERS if batch > 1 or "padding" not in name)
    shape = dict(batch=batch, sequence=sequence, is_ragged=True)
    return qwen3_30b(**shape, layers=layers, steps=steps, warm_up=30, contenders=contenders)


JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    "sft/defaults": functools.partial(qwen3_30b, checkpointing=True),
    "sft/no-checkpointing": functools.partial(qwen3_30b, checkpointing=False),
    "whole/8-sequences": functools.partial(ragged, 8, 1024),
    "whole/1-sequence": functools.partial(ragged, 1, 2048),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 48, "batch": 8, "sequence": 1024, "steps": 12}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    if min(options.values()) < 1 or options["sequence"] < 3:
        parser.error("each number must be at least 1, and --sequence at least 3")
    print(report.tables(list(ragged(**options))))


if __name__ == "__main__":
    main()
