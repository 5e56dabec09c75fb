"""Launches the hand-scheduled kernels, on the arguments of the Triton kernels that they stand in for."""

from typing import Any

from ..._runtime.runner import Runner
from ..problem import Choice
from .block_mm import block_mm


def launch_product(run: Runner, choice: Choice, arguments: dict[str, Any], constants: Any) -> None:
    block_mm(run, choice.tiles, arguments, constants)


def launch_wgrad(run: Runner, choice: Choice, arguments: dict[str, Any], constants: Any) -> None:
    raise NotImplementedError
