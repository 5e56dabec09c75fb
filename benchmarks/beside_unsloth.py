"""The ragged LoRA job of `sft.py` on eight layers, beside Unsloth (github.com/unslothai/unsloth) if it is installed.

    UNSLOTH_PYTHON=unsloth-env/bin/python python -m benchmarks whole/unsloth

Unsloth pins an older TRL than `moe_ops.integrations.trl` takes, so `UNSLOTH_PYTHON` names the interpreter of an
environment of its own, which should have the same torch. Importing it patches torch, transformers, PEFT and TRL, so
each of its runs has a process.

It loads the same random weights from a folder, and keeps its defaults for checkpointing, compilation, padding-free
batches and the loss. Its default optimiser, 8-bit AdamW, takes less memory than TRL's, so it runs with each.
"""

import gc
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from . import sft, timing
from .shapes import Row

THEIRS: dict[str, dict[str, Any]] = {"Unsloth": {}, "Unsloth, TRL's AdamW": {"optim": "adamw_torch_fused"}}
OURS = ("optimize", "optimize, compile=True")
# TRL's defaults, where Unsloth's would change the job, or make it wait for the card at each step in order to log.
_SAME_JOB = dict(
    gradient_accumulation_steps=1, seed=42, learning_rate=2e-5, warmup_steps=0, weight_decay=0.0, logging_steps=10
)


def job() -> sft.Setup:
    from .hf_model import FULL

    return sft.Setup(FULL, layers=8, sequence=1024, steps=40, is_ragged=True, warm_up=20)


def save(setup: sft.Setup, folder: Path) -> None:
    sft.model_for(setup, None)[0].save_pretrained(folder / "model")
    sft.tokenizer().save_pretrained(folder / "model")
    (folder / "setup.json").write_text(json.dumps(setup._asdict()))
    gc.collect()
    torch.cuda.empty_cache()


def train(folder: Path, contender: str) -> sft.Run:
    """Trains what `save` left in the folder. Unsloth has to be imported before transformers and TRL."""
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(folder / "unsloth_compiled_cache"))
    from unsloth import FastModel

    # isort: split
    import trl

    setup, lora = sft.Setup(**json.loads((folder / "setup.json").read_text())), sft.lora_config()
    model, tokenizer = FastModel.from_pretrained(
        str(folder / "model"), max_seq_length=setup.sequence, dtype=torch.bfloat16, load_in_4bit=False
    )
    targets = [*sorted(lora.target_modules), "gate_proj", "up_proj", "down_proj"]
    model = FastModel.get_peft_model(model, r=lora.r, lora_alpha=lora.lora_alpha, target_modules=targets)
    options = sft.options_for(setup, str(folder / "output"), **_SAME_JOB, **THEIRS[contender])
    return sft.timed(
        setup, trl.SFTTrainer(model, args=options, train_dataset=sft.dataset(setup), processing_class=tokenizer)
    )


def _in_a_process(python: str, folder: Path, contender: str) -> sft.Run:
    command = [python, "-m", __name__, str(folder), contender]
    subprocess.run(command, check=True, cwd=Path(__file__).parent.parent, stdout=sys.stderr)
    return sft.Run(*json.loads((folder / "run.json").read_text()))


def rows(setup: sft.Setup, runs: dict[str, sft.Run]) -> Iterator[Row]:
    """Speed-ups are over Unsloth's fastest run."""
    fastest = min((label for label in runs if label in THEIRS), key=lambda label: runs[label].ms)
    best = runs[fastest]
    sft.check_logs("loss", runs, fastest)
    for label, run in runs.items():
        if run.parameters != best.parameters:
            raise AssertionError(f"{label} trains {run.parameters} parameters, and Unsloth {best.parameters}")
        yield {
            "table": f"LoRA beside Unsloth, {setup.layers} layers, {setup.batch} x up to {setup.sequence} tokens",
            "contender": label,
            **sft.figures(setup, run, best),
            "first losses": ", ".join(f"{log['loss']:.4f}" for log in run.logs),
        }


def compare() -> Iterator[Row]:
    python = os.environ.get("UNSLOTH_PYTHON")
    if not (python or importlib.util.find_spec("unsloth")):
        return
    python = os.path.abspath(shutil.which(python) or python) if python else sys.executable
    setup = job()._replace(steps=1) if timing.single_run else job()
    with tempfile.TemporaryDirectory() as folder:
        save(setup, Path(folder))
        runs = {label: _in_a_process(python, Path(folder), label) for label in THEIRS}
    yield from rows(setup, runs | {label: sft.train(setup, label) for label in OURS})


JOBS: dict[str, Callable[[], Iterator[Row]]] = {"whole/unsloth": compare}

if __name__ == "__main__":
    Path(sys.argv[1], "run.json").write_text(json.dumps(train(Path(sys.argv[1]), sys.argv[2])))
