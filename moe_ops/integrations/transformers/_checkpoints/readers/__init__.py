"""A reader for each publisher's layout."""

from typing import Any

from ..files import WHO
from .bitsandbytes import BitsAndBytes
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gpt_oss import GptOss
from .gptq import Awq, Gptq, auto_round
from .modelopt import ModelOpt
from .reader import Reader
from .torchao import TorchAo

# By `quant_method`.
READERS: dict[str, Any] = {
    "auto-round": auto_round,
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": GptOss,
    "mxfp8": Fp8,
    "torchao": TorchAo,
}


def reader_for(settings: dict[str, Any], model_type: str) -> Reader:
    """Refuses by name any setting that is not supported."""
    method = settings.get("quant_method")
    is_modelopt = str(method).startswith("modelopt") or "quant_algo" in settings.get("quantization", settings)
    make = READERS.get("modelopt" if is_modelopt else str(method).lower().replace("intel/", ""))
    if make is None:
        raise NotImplementedError(
            f"{WHO}: the checkpoint's quant_method must be one of {', '.join(map(repr, READERS))}, or it must be dense "
            f"with quantize set, got {model_type} with the quant_method {method!r}"
        )
    return make(settings)


__all__ = ["Reader", "reader_for"]
