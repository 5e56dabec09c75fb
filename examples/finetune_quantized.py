"""From a quantised checkpoint to one that can be served. Needs `compressed-tensors`, `trl` and `peft`.

    python examples/finetune_quantized.py       # ibm-granite/granite-3.1-1b-a400m-instruct; writes 3.3 GiB

It rounds the experts to int4 with compressed-tensors, as a publisher would, loads them packed, tunes LoRA on them with
TRL, saves the result merged and as an adapter, and has stock transformers score the merged checkpoint.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from moe_ops.integrations import trl
from moe_ops.integrations.transformers import load_packed, optimize, save_adapter, save_merged

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMAT, GROUP = "pack-quantized", 32
SCHEME = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, group_size=GROUP))


def compress(matrix: Tensor) -> dict[str, Tensor]:
    scale, _ = calculate_qparams(*matrix.unflatten(1, (-1, GROUP)).aminmax(dim=2), SCHEME.weights)
    return BaseCompressor.get_value_from_registry(FORMAT).compress({"weight": matrix, "weight_scale": scale}, SCHEME)


def publish(name: str, folder: Path) -> None:
    """Granite's checkpoints hold each projection of a layer's experts as one stack."""
    AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key, each in tensors.items() if each.ndim == 3]:
        experts = [compress(matrix) for matrix in tensors.pop(key)]
        tensors |= {
            key.removesuffix("weight") + part: torch.stack([each[part] for each in experts]) for part in experts[0]
        }
    save_file(tensors, folder / "compressed", {"format": "pt"})
    (folder / "compressed").replace(folder / "model.safetensors")
    settings = QuantizationConfig(config_groups={"experts": SCHEME}, format=FORMAT, quantization_status="compressed")
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": settings.model_dump(mode="json")
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


@torch.no_grad()
def loss_of(model: Any, batch: dict[str, Tensor]) -> float:
    return model.eval()(**batch).loss.item()


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Granite MoE checkpoint")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("quantized-output"))
    options = parser.parse_args(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    publish(options.model, options.output / "int4")

    torch.manual_seed(0)
    model = load_packed(options.output / "int4", device_map=DEVICE)
    print(optimize(model))
    trl.enable()
    texts = [f"{a} + {b} = {a + b}" for a in range(4) for b in range(4)]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    losses = {"packed": loss_of(model, batch)}

    config = SFTConfig(
        options.output / "trainer",
        max_steps=options.steps,
        per_device_train_batch_size=len(texts),
        learning_rate=1e-3,
        bf16=DEVICE == "cuda",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], target_parameters=experts)
    dataset = Dataset.from_dict({"text": texts})
    trainer = SFTTrainer(model, args=config, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
    trainer.train()
    losses["trained"] = loss_of(trainer.model, batch)

    save_adapter(trainer.model, options.output / "adapter")
    save_merged(trainer.model, options.output / "merged")
    tokenizer.save_pretrained(options.output / "merged")
    stock = AutoModelForCausalLM.from_pretrained(options.output / "merged", device_map=DEVICE)
    losses["merged, in stock transformers"] = loss_of(stock, batch)
    print(*(f"{name}: loss {loss:.4f}" for name, loss in losses.items()), sep="\n")
    return losses


if __name__ == "__main__":
    main()
