"""Names that pickles hold, such as those of an exported program's example inputs."""

import sys

import torch

from .._values import operands

# Format version 2.
sys.modules["moe_ops._formats.operands"] = operands
torch.serialization.add_safe_globals([(operands.LoRA, "moe_ops._formats.operands.LoRA")])
