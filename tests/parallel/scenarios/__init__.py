"""Scenarios that every rank of a process group runs. Each rank makes the data of all, and checks its own part."""

from ..parallel.scenarios.registry import SCENARIOS
from . import experts, loss, modules

__all__ = ["SCENARIOS", "experts", "loss", "modules"]
