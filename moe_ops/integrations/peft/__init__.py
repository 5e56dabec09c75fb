"""PEFT's LoRA on these ops. `integrations.transformers` applies these patches; PEFT need not be installed."""
