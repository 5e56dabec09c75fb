"""Reinforcement learning with TRL's GRPO, on the experts that each rollout took. Needs `trl`.

    python examples/grpo_replay.py        # a tiny random model learns to answer with digits; no download
    python examples/grpo_replay.py --model ibm-granite/granite-3.1-1b-a400m-instruct

Each batch of rollouts is trained on twice. The routers move in between, and the tokens still take the same experts.
"""

import argparse
import runpy
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import moe_ops.integrations.trl
from moe_ops.integrations.transformers import optimize, record_routing


def share_of_digits(completions: list[str], **unused: object) -> list[float]:
    return [sum(map(str.isdigit, words)) / max(len(words), 4) for words in map(str.split, completions)]


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a checkpoint's name or folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="grpo-output")
    options = parser.parse_args(arguments)

    moe_ops.integrations.trl.enable(replay_routing=True)

    torch.manual_seed(0)
    if options.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    else:
        tiny = runpy.run_path(str(Path(__file__).with_name("finetune_trl.py")))
        tokenizer = tiny["digit_tokenizer"]()
        model = tiny["tiny_model"](len(tokenizer))
    print(optimize(model))
    prompts = [f"{a} + {b} =" for a in range(5) for b in range(5)]
    config = GRPOConfig(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=32,
        num_generations=8,
        num_iterations=2,
        max_completion_length=4,
        learning_rate=1e-5 if options.model else 2e-2,
        bf16=torch.cuda.is_available(),
        logging_steps=4,
        save_strategy="no",
        report_to=[],
    )
    dataset = Dataset.from_dict(dict(prompt=prompts))
    trainer = GRPOTrainer(model, share_of_digits, config, dataset, processing_class=tokenizer)
    trainer.train()

    with record_routing(model) as routing, torch.no_grad():
        model(**tokenizer(prompts, padding=True, return_tensors="pt").to(model.device))
    print("The first layer's load:", routing.counts[0].tolist())
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    main()
