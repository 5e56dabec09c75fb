"""How `load_packed` keeps a quantised weight in a model's own experts module.

The weight `w` is the parameters `w_blocks`, `w_scales`, and any `w_global_scale` or `w_zero_points`, after gpt-oss's
checkpoints. They hold their bits as integers, which casts and mixed precision leave alone, and FSDP shards like any
other parameter. `w` itself stays as an empty parameter: PEFT finds its targets by it, and plain transformers cannot
load a saved model without noticing.
"""

import weakref
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from ..._formats.encoded import QuantizedWeight, quantize_weight
from ..._formats.fp8 import count_blocks
from ..._formats.quantized import FORMATS
from ._fsdp import shard_integers

SUFFIXES = ("_blocks", "_scales", "_global_scale", "_zero_points")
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
    # Whether each row has a global scale, and not just each expert.
    global_rows: bool = False
    zero_points: bool = False

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """What each of its parts means, by their suffixes."""
        coding = FORMATS[self.format]
        dtypes = coding.data_dtype, getattr(torch, self.scale_dtype), torch.float32, torch.int8
        return dict(
            compress(zip(SUFFIXES, dtypes, strict=True), (True, True, coding.has_global_scale, self.zero_points))
        )

    def shapes(self, experts: int, rows: int, cols: int) -> dict[str, tuple[int, ...]]:
        """Those of the parts of a weight `[E, out, in]`."""
        rows, cols = (cols, rows) if self.transposed else (rows, cols)
        data = experts, rows, cols // FORMATS[self.format].packing
        blocks = experts, *count_blocks(self.block, rows, cols)
        shapes = data, blocks, blocks if self.zero_points else data[: 1 + self.global_rows]
        return dict(zip(self.dtypes, shapes, strict=False))


def storage_of(w: QuantizedWeight) -> Storage:
    global_rows = w.global_scale is not None and w.global_scale.ndim == 2
    scale_dtype = str(w.scale.dtype).removeprefix("torch.")
    return Storage(w.format, w._block, scale_dtype, w.transposed, global_rows, w.zero_point is not None)


def usual_storage(format: str, dtype: torch.dtype) -> Storage:
    """What `quantize_weight` makes of a weight of this dtype."""
    return storage_of(quantize_weight(torch.zeros(1, 1, 8, dtype=dtype, device="cpu"), format))


def parts_of(name: str, w: QuantizedWeight) -> dict[str, Tensor]:
    parts = zip(SUFFIXES, (w.data, w.scale, w.global_scale, w.zero_point), strict=True)
    return {name + suffix: part for suffix, part in parts if part is not None}


def bits_of(part: Tensor) -> Tensor:
    """16-bit floats become pairs of bytes, because NCCL has no 16-bit integers."""
    if not part.is_floating_point():
        return part
    bits = torch.int32 if part.itemsize == 4 else torch.uint8
    return part.view(bits) if part.itemsize != 2 else part.flatten().view(bits).view(*part.shape[:-1], -1)


def _from_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return bits if bits.dtype == dtype else bits.view(dtype)


def part_names(module: Any) -> list[str]:
    return [name + suffix for name, storage in module.packed_weights.items() for suffix in storage.dtypes]


def host_layer(module: Any) -> Any:
    """What fetches the module's parts, if `offload` keeps them on the host. The empty `w` is on the card even then."""
    return getattr(module, "host_layer", None)


class _KeepBits:
    """Stands in for a module's `_apply`, through which `Module.type` would convert integers too."""

    def __init__(self, module: nn.Module) -> None:
        # A cycle would keep a deleted model's memory until the next collection.
        self.module: Any = weakref.ref(module)
        shard_integers()

    def __reduce__(self) -> tuple[Any, ...]:
        return _KeepBits, (self.module(),)

    def __call__(self, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        def keeping(tensor: Tensor) -> Tensor:
            result = function(tensor)
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        if (layer := host_layer(self.module())) is not None:
            layer.streamer.release()
        return type(self.module())._apply(self.module(), keeping, *args, **kwargs)


def _accept_checkpoints(module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """`load_state_dict` also takes the parts as files hold them: in their own dtypes, or in gpt-oss's layout."""
    for name, storage in module.packed_weights.items():
        state.setdefault(prefix + name, getattr(module, name))
        for suffix, dtype in storage.dtypes.items():
            part = state.get(prefix + name + suffix)
            if part is not None:
                part = part.flatten(2) if part.ndim == 4 else part
                state[prefix + name + suffix] = bits_of(part.to(dtype)) if part.is_floating_point() else part


def pack(module: Any, name: str, storage: Storage) -> None:
    """Replaces a dense weight by uninitialised parts on its device."""
    dense, packing = getattr(module, name), FORMATS[storage.format].packing
    shape = (dense.mT if module.is_transposed else dense).shape
    if (cols := shape[1 if storage.transposed else 2]) % packing:
        raise NotImplementedError(
            f"moe_ops cannot keep {name} in {storage.format!r}: its rows have {cols} weights, "
            f"which is no multiple of {packing}"
        )
    module.register_parameter(name, nn.Parameter(dense.new_empty(0), requires_grad=False))
    for suffix, sizes in storage.shapes(*shape).items():
        bits = bits_of(dense.new_empty(sizes, dtype=storage.dtypes[suffix]))
        module.register_parameter(name + suffix, nn.Parameter(bits, requires_grad=False))
    if "packed_weights" not in vars(module):
        vars(module).update(packed_weights={}, _apply=_KeepBits(module))
        module.register_load_state_dict_pre_hook(_accept_checkpoints)
    module.packed_weights[name] = storage


def unpack(module: Any, name: str, dense: Tensor) -> None:
    """Undoes `pack`. `dense` is `[E, out, in]`."""
    for suffix in module.packed_weights.pop(name).dtypes:
        delattr(module, name + suffix)
    vars(module).pop("host_layer", None)
    setattr(module, name, nn.Parameter((dense.mT if module.is_transposed else dense).contiguous(), requires_grad=False))


def packed_weight(module: Any, name: str, get: Callable[[Any, str], Tensor] = getattr) -> QuantizedWeight:
    """`[E, out, in]`, if `pack` has been called for it. `get` fetches a parameter."""
    storage = module.packed_weights[name]
    parts = [_from_bits(get(module, name + suffix), dtype) for suffix, dtype in storage.dtypes.items()]
    zero_point = parts.pop() if storage.zero_points else None
    return QuantizedWeight(storage.format, *parts, zero_point=zero_point, transposed=storage.transposed)


def on_its_device(module: Any, name: str, w: QuantizedWeight) -> QuantizedWeight:
    """Where the module computes, even if the weight is offloaded."""
    return w if host_layer(module) is None else w.to(getattr(module, name).device)


def has_plain_fp8_gate(module: Any) -> bool:
    if not (_KNOWN_GATE and type(module)._apply_gate is FP8Experts._apply_gate):
        return False
    settings = [getattr(module, name, None) for name in _CLAMPS]
    return all(each is None or each is False for each in settings)
