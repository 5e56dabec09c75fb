"""TRL's `SFTTrainer` with LoRA on Qwen3-30B-A3B's layers and head: stock, against `optimize` with `trl.enable`.

Both start from the same random weights and see the same random tokens. Only the length of the run and what it prints
and saves differ from TRL's defaults, so a step has eight sequences, bf16 autocast, the routers' auxiliary loss,
clipping and AdamW. Times are wall times of whole steps, and the peak memory includes the weights.
"""

import contextlib
import functools
import gc
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from . import timing
from .shapes import Row

RANK, BATCH = 16, 8
# The first steps are logged and compared, and are not timed.
WARM_UP = 3
# Relative. In bf16 a few tokens with near-tied scores go to other experts, which the gradient's norm shows.
TOLERANCES = {"loss": 2e-3, "entropy": 2e-3, "grad_norm": 5e-2}


class Setup(NamedTuple):
    sizes: Mapping[str, int]
    layers: int = 8
    sequence: int = 512
    steps: int = 12
    device: str = "cuda"
    checkpointing: bool = True


class Run(NamedTuple):
    logs: list[dict[str, float]]
    ms: float
    peak_mib: float | None


def _tokenizer() -> Any:
    """The data is already tokens, so the trainer reads only the special ones."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, unk_token="<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def _dataset(setup: Setup) -> Any:
    import datasets

    shape, prompt = ((WARM_UP + setup.steps) * BATCH, setup.sequence), setup.sequence // 2
    tokens = torch.randint(2, setup.sizes["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
    labels = torch.where(torch.arange(setup.sequence) < prompt, -100, tokens)
    return datasets.Dataset.from_dict({"input_ids": tokens.tolist(), "labels": labels.tolist()})


def trainer_for(setup: Setup, folder: str, *, optimized: bool) -> Any:
    import peft
    import transformers
    import trl

    from moe_ops.integrations.transformers import optimize

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**setup.sizes, num_hidden_layers=setup.layers, norm_topk_prob=True)
    with torch.device(setup.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if optimized:
        report = optimize(model)
        if not all(entry.optimized for entry in report.entries):
            raise AssertionError(f"some of the model stays stock\n{report}")
    torch.manual_seed(0)
    lora = peft.LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )
    options = trl.SFTConfig(
        folder,
        max_steps=WARM_UP + setup.steps,
        per_device_train_batch_size=BATCH,
        use_cpu=setup.device == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **({} if setup.checkpointing else {"gradient_checkpointing": False}),
    )
    return trl.SFTTrainer(
        model, args=options, train_dataset=_dataset(setup), processing_class=_tokenizer(), peft_config=lora
    )


def _train(setup: Setup, *, optimized: bool) -> Run:
    import transformers

    from moe_ops.integrations import trl

    on_gpu, times = setup.device == "cuda", []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
            control.should_log |= state.global_step <= WARM_UP
            if state.global_step in (WARM_UP, state.max_steps):
                if on_gpu:
                    torch.cuda.synchronize()
                times.append(time.perf_counter())
            if on_gpu and state.global_step == WARM_UP:
                torch.cuda.reset_peak_memory_stats()

    gc.collect()  # a trainer holds its model in cycles
    with contextlib.ExitStack() as stack:
        if optimized:
            stack.callback(trl.disable)
            if not trl.enable():
                raise AssertionError("TRL keeps its own head")
        trainer = trainer_for(setup, stack.enter_context(tempfile.TemporaryDirectory()), optimized=optimized)
        trainer.add_callback(Clock())
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    return Run(trainer.state.log_history[:WARM_UP], 1e3 * (times[1] - times[0]) / setup.steps, peak)


def compare(setup: Setup) -> Iterator[Row]:
    setup = setup._replace(steps=1) if timing.single_run else setup
    runs = {"stock": _train(setup, optimized=False), "moe_ops": _train(setup, optimized=True)}
    gc.collect()
    stock = runs["stock"]
    for name, tolerance in TOLERANCES.items():
        theirs, ours = ([log[name] for log in run.logs] for run in runs.values())
        if not all(abs(one - other) <= tolerance * other for one, other in zip(ours, theirs, strict=True)):
            raise AssertionError(f"the first steps' {name} is {ours}, and stock's is {theirs}")
    for label, run in runs.items():
        yield {
            "table": f"TRL's SFTTrainer with LoRA, {setup.layers} layers, {BATCH * setup.sequence} tokens a step",
            "checkpointing": "on" if setup.checkpointing else "off",
            "contender": label,
            "ms": run.ms,
            "tokens per second": 1e3 * BATCH * setup.sequence / run.ms,
            "speed-up": stock.ms / run.ms,
            "peak MiB": run.peak_mib,
            "first loss": f"{run.logs[0]['loss']:.4f}",
            "first gradient norm": f"{run.logs[0]['grad_norm']:.4f}",
        }


def qwen3_30b(*, checkpointing: bool) -> Iterator[Row]:
    from .hf_model import FULL

    return compare(Setup(FULL, checkpointing=checkpointing))


JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    "sft/defaults": functools.partial(qwen3_30b, checkpointing=True),
    "sft/no-checkpointing": functools.partial(qwen3_30b, checkpointing=False),
}
