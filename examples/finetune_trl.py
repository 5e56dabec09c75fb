"""Fine-tune a Mixture-of-Experts model with TRL and LoRA, on moe_ops. Needs `trl` and `peft`.

    python examples/finetune_trl.py                                # a tiny random model learns sums; no download
    python examples/finetune_trl.py --model Qwen/Qwen3-30B-A3B     # the same on a real checkpoint

The attention and the experts get adapters. The head stays frozen, so scoring the tokens and its backward pass take
two products with it, not three.
"""

import argparse

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import SFTConfig, SFTTrainer

import moe_ops.integrations.trl
from moe_ops.integrations.transformers import optimize


def digit_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "+", "=", *"0123456789"]
    tokenizer = Tokenizer(models.WordLevel({word: place for place, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", unk_token="<unk>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def tiny_model(vocabulary: int) -> transformers.PreTrainedModel:
    config = transformers.Qwen3MoeConfig(
        vocab_size=vocabulary,
        hidden_size=32,
        moe_intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.2,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a checkpoint's name or folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", default="trl-output")
    options = parser.parse_args(arguments)

    moe_ops.integrations.trl.enable()

    torch.manual_seed(0)
    if options.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    else:
        tokenizer = digit_tokenizer()
        model = tiny_model(len(tokenizer))
    print(optimize(model))
    # The experts' weights are stacks rather than linear layers, so PEFT finds them as parameters.
    lora = LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    sums = [dict(prompt=f"{a} + {b} =", completion=f" {a + b}") for a in range(5) for b in range(5)]
    config = SFTConfig(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=len(sums),
        learning_rate=1e-4 if options.model else 1e-2,
        bf16=torch.cuda.is_available(),
        logging_steps=max(1, options.steps // 10),
        save_strategy="no",
        report_to=[],
    )
    trainer = SFTTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_list(sums),
        processing_class=tokenizer,
        peft_config=lora,
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
