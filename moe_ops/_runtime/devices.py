"""Which implementation a device gets, the Triton kernels or plain PyTorch, and what its card can do."""

import functools
import importlib
import importlib.util
import os
from typing import Any, NamedTuple

import torch

# A wrong barrier corrupts silently, so a release is listed only once the kernels' values have been checked on a GPU.
GLUON_RELEASES = ("3.6", "3.7", "3.8", "3.9")
GLUON_SWITCH = "MOE_OPS_DISABLE_GLUON"


class Path(NamedTuple):
    triton: bool
    reason: str


class Card(NamedTuple):
    """The properties of a GPU, and of the Triton that drives it, that the choice of a kernel depends on."""

    capability: int
    sms: int
    shared_memory: int
    tma: bool
    # Why the warp-specialised kernels cannot run. Empty if they can.
    no_gluon: str = ""

    @property
    def fp8(self) -> bool:
        """Whether Triton has fp8 types for it. If not, kernels receive fp8 data as integers."""
        return self.capability >= 89


# The interpreter takes Hopper's paths, with so few CTAs that persistent loops go round more than once.
INTERPRETER = Card(capability=90, sms=3, shared_memory=232448, tma=True, no_gluon="the interpreter cannot run Gluon")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_release() -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.import_module("triton").__version__.split(".")[:2])


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and has_triton()


@functools.cache
def _cuda_path(device: torch.device) -> Path:
    if torch.version.hip:
        return Path(False, "the kernels are written for NVIDIA GPUs")
    if not has_triton():
        return Path(False, "Triton is not installed")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return Path(False, f"the kernels need sm_80 or later, and this card is sm_{major}{minor}")
    return Path(True, f"the card is sm_{major}{minor}")


def path_for(device: torch.device) -> Path:
    kind = device.type
    if kind == "cuda":
        return _cuda_path(device)
    if kind == "cpu" and interpreting():
        return Path(True, "TRITON_INTERPRET=1 runs the kernels in Triton's interpreter")
    return Path(False, f"the kernels need a CUDA device, and this is {kind}")


def why_no_gluon() -> str:
    if os.environ.get(GLUON_SWITCH, "0") not in ("", "0"):
        return f"{GLUON_SWITCH} is set"
    if interpreting():
        return INTERPRETER.no_gluon
    release = ".".join(map(str, triton_release()))
    return "" if release in GLUON_RELEASES else f"the Gluon kernels have not been checked on Triton {release}"


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return Card(
        capability=capability,
        sms=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
        tma=capability >= 90,
        no_gluon=why_no_gluon(),
    )


def checks_values(device: torch.device) -> bool:
    """Whether ops read offsets, row maps and labels to check them. Only on the CPU does that cost no wait."""
    return device.type == "cpu"
