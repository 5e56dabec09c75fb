"""Fine-tune a Hugging Face MoE model on a text with `Trainer`, its experts and its loss running on moe_ops.

    python examples/finetune_hf.py                              # Granite 1B-A400M, on Python's reference manual
    python examples/finetune_hf.py MODEL --text book.txt --output tuned
    python examples/finetune_hf.py --lora 8 --steps 2 --batch 1 --context 64      # small enough for a CPU

It needs transformers and accelerate, and peft for --lora. Without --lora, AdamW takes 16 bytes per parameter. With it,
on a GPU, the frozen weights take 2 bytes each, and only the adapters are fp32.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from moe_ops.integrations.transformers import fuse_loss, register


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="sequences per pass")
    parser.add_argument("--accumulate", type=int, default=1, help="passes per step")
    parser.add_argument("--context", type=int, default=512, help="tokens per sequence")
    parser.add_argument("--lr", type=float, help="default: 2e-5, or 2e-4 with --lora")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters on the experts, and nothing else")
    parser.add_argument("--compile", action="store_true", help="run the model under torch.compile")
    parser.add_argument("--output", type=Path, help="a folder to save the result in")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.accumulate) < 1 or options.context < 2:
        parser.error("--steps, --batch and --accumulate must be at least 1, and --context at least 2")
    try:
        text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.context:
        parser.error(f"--text must have at least --context = {options.context} tokens, got {len(tokens)}")
    dataset = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.context, options.context)]

    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if options.lora and on_gpu else torch.float32

    # These three lines are all that moe_ops asks for.
    register()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, experts_implementation="moe_ops")
    fuse_loss(model)

    if options.lora:
        from peft import LoraConfig, get_peft_model

        # The experts' weights are parameters with three dimensions, rather than nn.Linear modules.
        # Their adapters run inside the experts' kernels, and are saved in PEFT's own format.
        weights = [name for name, weight in model.named_parameters() if "experts" in name and weight.ndim == 3]
        model = get_peft_model(model, LoraConfig(r=options.lora, target_modules=[], target_parameters=weights))

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            gradient_accumulation_steps=options.accumulate,
            learning_rate=options.lr or (2e-4 if options.lora else 2e-5),
            bf16=on_gpu,
            dataloader_pin_memory=on_gpu,
            torch_compile=options.compile,
            logging_steps=max(options.steps // 20, 1),
            save_strategy="no",
            report_to="none",
        )
        result = Trainer(model, settings, train_dataset=dataset).train()
    print(f"mean loss {result.training_loss:.3f} over {result.global_step} steps")
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
