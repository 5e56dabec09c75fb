"""Writes the pickles beside this file. Run it with the release that they stand for on `PYTHONPATH`."""

import io
import lzma
from pathlib import Path

import torch
import transformers

from moe_ops.integrations.transformers import fuse_loss, optimize

SIZES = dict(vocab_size=8, hidden_size=8, intermediate_size=4, num_hidden_layers=1, num_attention_heads=2)
SIZES |= dict(num_key_value_heads=1, num_experts_per_tok=2, num_local_experts=3, initializer_range=0.3)
CASES = {
    "optimized": ("mixtral", {}, optimize),
    "without the loss": ("mixtral", {}, lambda model: optimize(model, loss=False)),
    "only the loss": ("mixtral", {}, lambda model: fuse_loss(model, in_eval=True)),
    "dense without the loss": ("llama", {}, lambda model: optimize(model, loss=False)),
    "blocks": ("jetmoe", dict(kv_channels=4), optimize),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    stored, tokens = {}, torch.randint(8, (2, 5))
    for name, (family, settings, change) in CASES.items():
        config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        loss = model(tokens, labels=tokens).loss.item()
        change(model)
        stored[name] = model, tokens, loss
    torch.save(stored, buffer := io.BytesIO())
    release = ".".join(transformers.__version__.split(".")[:2])
    Path(__file__).with_name(f"0.1-transformers-{release}.pt.xz").write_bytes(lzma.compress(buffer.getvalue()))
