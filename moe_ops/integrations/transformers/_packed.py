"""transformers' experts whose weights stay quantised, and how their tensors map to a `QuantizedWeight`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ..._formats.encoded import QuantizedWeight

_PROJECTIONS = ("gate_up_proj", "down_proj")
# The settings that make the gate of `FP8Experts` something other than `act_fn(gate) * up`.
_CLAMPS = ("swiglu_alpha", "swiglu_limit", "limit", "limit_after_act", "gate_softcap", "up_softcap")
_ARITHMETIC = ("chunk", "act_fn", "clamp", "torch", "sigmoid", "tanh", "float", "dtype", "to")
# A release that reads any other setting gets its own gate called.
_KNOWN_GATE = set(FP8Experts._apply_gate.__code__.co_names) <= {*_CLAMPS, *_ARITHMETIC}


def _frozen(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.uint8), requires_grad=False)


def _without_targets(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in _PROJECTIONS:
        del state[prefix + name]


def _with_targets(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name in _PROJECTIONS:
        state.setdefault(prefix + name, getattr(module, name))


@use_experts_implementation(is_transposed=True, has_bias=True)
class PackedGptOssExperts(nn.Module):
    """gpt-oss's experts, with the tensors of its MXFP4 checkpoints under their own names."""

    _apply_gate = GptOssExperts._apply_gate

    def __init__(self, config: Any, dense: Any) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = dense.num_experts, dense.alpha, dense.limit
        self.gate_up_proj_bias, self.down_proj_bias = dense.gate_up_proj_bias, dense.down_proj_bias
        for name in _PROJECTIONS:
            experts, depth, cols = getattr(dense, name).shape
            self.register_parameter(f"{name}_blocks", _frozen(experts, cols, depth // 32, 16))
            self.register_parameter(f"{name}_scales", _frozen(experts, cols, depth // 32))

    def add_targets(self) -> None:
        """Empty parameters under the dense weights' names, for PEFT to find. No state dict holds them."""
        for name in _PROJECTIONS:
            self.register_parameter(name, nn.Parameter(self.down_proj_bias.new_empty(0), requires_grad=False))
        self.register_state_dict_post_hook(_without_targets)
        self.register_load_state_dict_pre_hook(_with_targets)

    def forward(self, *arguments: Tensor) -> Tensor:
        raise NotImplementedError("moe_ops: packed experts run only with experts_implementation='moe_ops'")


def is_packed(module: Any) -> bool:
    return isinstance(module, (PackedGptOssExperts, FP8Experts))


def has_plain_fp8_gate(module: Any) -> bool:
    if not (_KNOWN_GATE and type(module)._apply_gate is FP8Experts._apply_gate):
        return False
    settings = [getattr(module, name, None) for name in _CLAMPS]
    return all(each is None or each is False for each in settings)


def _unsupported_variant(module: Any, data: Tensor, scale: Tensor) -> str | None:
    if module.activation_scheme != "dynamic":
        return f"activation_scheme={module.activation_scheme!r}"
    if data.dtype != torch.float8_e4m3fn:
        return f"weights in {data.dtype}"
    if scale.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"scales in {scale.dtype}"
    if module.block_size is None or tuple(module.block_size) != (128, 128):
        return f"weight_block_size={module.block_size}"
    # Gate and up have their own blocks, which are the stack's only if the first ends on a boundary.
    if module.has_gate and module.intermediate_dim % 128:
        return f"an intermediate size of {module.intermediate_dim}, which 128 does not divide"
    return None


def weight_of(module: Any, name: str) -> Tensor | QuantizedWeight:
    """One of the experts' weights, as `[E, out, in]`."""
    if isinstance(module, PackedGptOssExperts):
        return QuantizedWeight("mxfp4", getattr(module, name + "_blocks").flatten(2), getattr(module, name + "_scales"))
    w = getattr(module, name)
    if not isinstance(module, FP8Experts):
        return w.mT if module.is_transposed else w
    scale = getattr(module, name + "_scale_inv")
    variant = _unsupported_variant(module, w, scale)
    if variant is not None:
        raise NotImplementedError(f"moe_ops does not support fp8 experts with {variant}; load the model dequantised")
    # transformers marks every floating-point parameter as trained, though it trains none of these.
    return QuantizedWeight("fp8", w.detach(), scale.detach())
