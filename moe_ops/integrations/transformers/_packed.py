"""How `load_packed` keeps a quantised weight in a model's own experts module.

The weight `w` is the parameters `w_blocks`, `w_scales` and `w_global_scale`, as gpt-oss's checkpoints name them. `w`
itself stays as an empty parameter: PEFT finds its targets by it, and plain transformers cannot load a saved model
without noticing.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from ..._formats.encoded import QuantizedWeight, quantize_weight
from ..._formats.fp8 import count_blocks
from ..._formats.quantized import FORMATS

SUFFIXES = ("_blocks", "_scales", "_global_scale")
# The settings that make the gate of `FP8Experts` something other than `act_fn(gate) * up`.
_CLAMPS = ("swiglu_alpha", "swiglu_limit", "limit", "limit_after_act", "gate_softcap", "up_softcap")
_ARITHMETIC = ("chunk", "act_fn", "clamp", "torch", "sigmoid", "tanh", "float", "dtype", "to")
# A release that reads any other setting gets its own gate called.
_KNOWN_GATE = set(FP8Experts._apply_gate.__code__.co_names) <= {*_CLAMPS, *_ARITHMETIC}


class Storage(NamedTuple):
    """All that a saved config must say of a weight, beside its shape."""

    format: str
    block: tuple[int, int]
    scale_dtype: str
    # Whether the data lies as `[E, in, out]`.
    transposed: bool = False


def storage_of(w: QuantizedWeight) -> Storage:
    return Storage(w.format, w._block, str(w.scale.dtype).removeprefix("torch."), w.transposed)


def usual_storage(format: str, dtype: torch.dtype) -> Storage:
    """What `quantize_weight` makes of a weight of this dtype."""
    return storage_of(quantize_weight(torch.zeros(1, 1, 8, dtype=dtype, device="cpu"), format))


def parts_of(name: str, w: QuantizedWeight) -> dict[str, Tensor]:
    parts = zip(SUFFIXES, (w.data, w.scale, w.global_scale), strict=True)
    return {name + suffix: part for suffix, part in parts if part is not None}


def pack(module: Any, name: str, storage: Storage) -> None:
    """Replaces a dense weight by uninitialised parts on its device."""
    dense, coding = getattr(module, name), FORMATS[storage.format]
    experts, rows, cols = (dense.mT if module.is_transposed != storage.transposed else dense).shape
    if cols % coding.packing:
        raise NotImplementedError(
            f"moe_ops cannot keep {name} in {storage.format!r}: its rows have {cols} weights, "
            f"which is no multiple of {coding.packing}"
        )
    w = QuantizedWeight(
        storage.format,
        dense.new_empty(experts, rows, cols // coding.packing, dtype=coding.data_dtype),
        dense.new_empty(experts, *count_blocks(storage.block, rows, cols), dtype=getattr(torch, storage.scale_dtype)),
        dense.new_empty(experts, dtype=torch.float32) if coding.has_global_scale else None,
    )
    for key, part in {name: dense.new_empty(0), **parts_of(name, w)}.items():
        module.register_parameter(key, nn.Parameter(part, requires_grad=False))
    vars(module).setdefault("packed_weights", {})[name] = storage


def packed_weight(module: Any, name: str) -> QuantizedWeight:
    """`[E, out, in]`, if `pack` has been called for it."""
    storage = module.packed_weights[name]
    data, scale = getattr(module, name + "_blocks"), getattr(module, name + "_scales")
    global_scale = getattr(module, name + "_global_scale", None)
    coding = FORMATS[storage.format]
    is_exact = scale.dtype in (getattr(torch, storage.scale_dtype), torch.float32)
    if not is_exact or scale.dtype not in coding.scale_dtypes or data.dtype != coding.data_dtype:
        raise TypeError(f"moe_ops: a cast of the model has changed its quantised {name}; pass dtype to load_packed")
    # gpt-oss gives each block a dimension of its own.
    data = data.flatten(2) if data.ndim == 4 else data
    return QuantizedWeight(storage.format, data, scale, global_scale, transposed=storage.transposed)


def has_plain_fp8_gate(module: Any) -> bool:
    if not (_KNOWN_GATE and type(module)._apply_gate is FP8Experts._apply_gate):
        return False
    settings = [getattr(module, name, None) for name in _CLAMPS]
    return all(each is None or each is False for each in settings)
