"""Format version 2 had an op for each form of the layer. Each is now a call of the one op."""

from typing import Any

from torch import Tensor

from .._ops.common.library import composite, ops
from .._ops.layer.arguments import ACTIVATION, WEIGHTS
from .._ops.quant.scaled_mm import SCALED_PRODUCT

_CURVE = f"{ACTIVATION}, Tensor? clamp"
_ROUTED = (
    f"Tensor x, Tensor? row_of_slot, Tensor? slot_of_row, Tensor offsets, Tensor? probs, {WEIGHTS}, Tensor? up_master,"
    f" Tensor? down_master, {_CURVE}, bool probs_first, bool save, Tensor? w_gate, Tensor? gate_master"
)
_FEW = f"Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, {_CURVE}, Tensor? w_gate"
_ADAPTERS = "Tensor? up_a, Tensor? up_b, float up_scale, Tensor? down_a, Tensor? down_b, float down_scale"
_FORMATS = (
    "str up_format, Tensor w_up_scale, Tensor? w_up_global_scale, str down_format, Tensor w_down_scale,"
    " Tensor? w_down_global_scale"
)
_TWO, _EIGHT = "(Tensor, Tensor)", f"({', '.join(['Tensor'] * 8)})"


def _renamed(schema: str, target: str) -> None:
    """Defines an op as `target`, which takes the same arguments by name and may return more."""

    def translate(arguments: tuple[Any, ...]) -> Any:
        results = getattr(ops, target).default(**dict(zip(names, arguments, strict=False)))
        return results if isinstance(results, Tensor) else results[: len(defined.returns)]

    composite(schema)(translate)
    defined = getattr(ops, schema[: schema.index("(")]).default._schema
    names = [each.name for each in defined.arguments]


_renamed(f"_dense_experts({_ROUTED}) -> {_TWO}", "_experts")
_renamed(f"_adapted_experts({_ROUTED}, {_ADAPTERS}, bool transposed) -> {_EIGHT}", "_experts")
_renamed(f"_quantized_experts({_ROUTED}, {_FORMATS}) -> {_TWO}", "_experts")
_renamed(f"_quantized_adapted_experts({_ROUTED}, {_FORMATS}, {_ADAPTERS}, bool transposed) -> {_EIGHT}", "_experts")
_renamed(f"_adapted_few_tokens({_FEW}, {_ADAPTERS}) -> Tensor", "_few_tokens")
_renamed(f"_quantized_few_tokens({_FEW}, {_FORMATS}) -> Tensor", "_few_tokens")
_renamed(f"_quantized_adapted_few_tokens({_FEW}, {_FORMATS}, {_ADAPTERS}) -> Tensor", "_few_tokens")
_renamed(
    "_routed_adapted_experts(Tensor x, Tensor row_of_slot, Tensor slot_of_row, Tensor offsets, Tensor? probs,"
    f" {WEIGHTS}, {ACTIVATION}, bool probs_first, str? fp8, {_ADAPTERS}, Tensor? clamp=None) -> Tensor",
    "_routed_experts",
)
_renamed(
    f"_clamped_fp8_mm({SCALED_PRODUCT}, str recipe, Tensor w, Tensor data, Tensor? row_of_slot, Tensor? slot_of_row,"
    " str? activation, float alpha, float limit, Tensor clamp) -> Tensor",
    "_fp8_mm",
)
_renamed(
    "_clamped_quantize(Tensor x, int[] block, ScalarType dtype, bool transposed, Tensor? offsets, str? activation,"
    f" float alpha, float limit, Tensor clamp) -> {_TWO}",
    "_quantize",
)
