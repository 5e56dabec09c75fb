"""Scenarios that every rank of a process group runs. Each rank makes the data of all, and checks its own part."""

from . import experts, lora, loss, modules, trainers
from .registry import SCENARIOS

__all__ = ["SCENARIOS", "experts", "lora", "loss", "modules", "trainers"]
