"""A quantised weight as one value: unchecked for ops and programs, and checked for users."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .fp8 import count_blocks
from .quantized import FORMATS, Quantized
from .quantized.quantized import Block

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SHIFTED = tuple(name for name, coding in FORMATS.items() if coding.takes_zero_points)


class Encoded:
    """Stands where a dense stack of matrices would. Its tensors lie as `[E, out, in]`, even if it is `transposed`."""

    # A weight that was pickled without this attribute has none.
    zero_point: Tensor | None = None

    def __init__(
        self, format: str, data: Tensor, scale: Tensor, extra: Tensor | None = None, *, transposed: bool = False
    ) -> None:
        """No format has both zero points and a global scale, so ops take either as one `extra` tensor."""
        self.format, self.data, self.scale, self.transposed = format, data, scale, transposed
        is_shifted = format in _SHIFTED
        self.global_scale, self.zero_point = None if is_shifted else extra, extra if is_shifted else None

    @property
    def _extra(self) -> Tensor | None:
        return self.global_scale if self.zero_point is None else self.zero_point

    @property
    def _coding(self) -> Quantized:
        return FORMATS[self.format]

    @property
    def _stored_shape(self) -> tuple[int, int, int]:
        experts, rows, elements = self.data.shape
        return experts, rows, elements * self._coding.packing

    @property
    def _block(self) -> Block:
        block = self._coding.block_of(self._stored_shape, self.scale)
        assert block is not None
        return block

    @property
    def shape(self) -> torch.Size:
        experts, rows, cols = self._stored_shape
        return torch.Size((experts, cols, rows) if self.transposed else (experts, rows, cols))

    @property
    def mT(self) -> Any:
        return Encoded(self.format, self.data, self.scale, self._extra, transposed=not self.transposed)

    def _matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        parts = self.data, self.scale, self.global_scale, self.zero_point
        matrix = self._coding.decode(self._block, *[each if each is None else each[expert] for each in parts]).to(dtype)
        return matrix.mT if self.transposed else matrix


def _coding_of(who: str, format: str) -> Quantized:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"moe_ops.{who}: format must be one of {', '.join(map(repr, FORMATS))}, got {format!r}")
    return FORMATS[format]


def _check_part(who: str, name: str, part: Any, dtypes: tuple[torch.dtype, ...], data: Tensor) -> None:
    if not isinstance(part, Tensor):
        raise TypeError(f"moe_ops.{who}: {name} must be a tensor, got {type(part).__name__}")
    if part.dtype not in dtypes:
        raise TypeError(f"moe_ops.{who}: {name} must have the dtype {' or '.join(map(str, dtypes))}, got {part.dtype}")
    if part.device != data.device:
        raise ValueError(f"moe_ops.{who}: {name} must be on the data's device ({data.device}), got {part.device}")


def check_encoded(who: str, w: Encoded) -> None:
    """In Python that Dynamo can trace."""
    coding, of = _coding_of(who, w.format), f"of the format {w.format!r}"
    _check_part(who, f"the data {of}", w.data, (coding.data_dtype,), w.data)
    _check_part(who, f"the scale {of}", w.scale, coding.scale_dtypes, w.data)
    if w.data.ndim != 3:
        last = "in" if coding.packing == 1 else f"in/{coding.packing}"
        cure = "; merge its blocks with data.flatten(2)" if w.data.ndim == 4 else ""
        raise ValueError(f"moe_ops.{who}: the data {of} must have shape [E, out, {last}], got {[*w.data.shape]}{cure}")
    experts, rows, cols = shape = w._stored_shape
    if coding.block_of(shape, w.scale) is None:
        fitting = dict.fromkeys(str([experts, *count_blocks(block, rows, cols)]) for block in coding.blocks)
        raise ValueError(
            f"moe_ops.{who}: the scale {of} must have shape {' or '.join(fitting)} to fit data that holds "
            f"[E, out, in] = {[*shape]}, got {[*w.scale.shape]}"
        )
    if w.zero_point is not None:
        if not coding.takes_zero_points:
            raise ValueError(f"moe_ops.{who}: the format {w.format!r} has no zero_point, got one")
        _check_part(who, f"the zero_point {of}", w.zero_point, (torch.int8,), w.data)
        if w.zero_point.shape != w.scale.shape:
            raise ValueError(
                f"moe_ops.{who}: the zero_point {of} must have the shape of the scale, {[*w.scale.shape]}, "
                f"got {[*w.zero_point.shape]}"
            )
    if w.global_scale is None:
        if coding.has_global_scale:
            raise ValueError(f"moe_ops.{who}: the format {w.format!r} needs a global_scale, of shape [E] or [E, out]")
        return
    if not coding.has_global_scale:
        raise ValueError(f"moe_ops.{who}: the format {w.format!r} has no global_scale, got one")
    _check_part(who, f"the global_scale {of}", w.global_scale, (torch.float32,), w.data)
    if tuple(w.global_scale.shape) != (experts,) and tuple(w.global_scale.shape) != (experts, rows):
        raise ValueError(
            f"moe_ops.{who}: the global_scale {of} must have shape [E] = {[experts]} or [E, out] = {[experts, rows]}, "
            f"got {[*w.global_scale.shape]}"
        )


class QuantizedWeight(Encoded):
    """Frozen weights `[E, out, in]`, in a checkpoint's own tensors, which are not copied.

    `format` is `"fp8"`, `"int8"`, `"mxfp4"`, `"nvfp4"`, `"int4"`, `"nf4"` or `"mxfp8"`. Every scale multiplies.
    The integer formats may have an int8 `zero_point` for each scale, which is subtracted first.
    `experts` takes the weight as it is, and `grouped_mm` takes its `mT`.
    """

    def __init__(
        self,
        format: str,
        data: Tensor,
        scale: Tensor,
        global_scale: Tensor | None = None,
        *,
        zero_point: Tensor | None = None,
        transposed: bool = False,
    ) -> None:
        super().__init__(format, data, scale, transposed=transposed)
        self.global_scale, self.zero_point = global_scale, zero_point
        check_encoded("QuantizedWeight", self)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format!r}, shape={[*self.shape]}, device={str(self.device)!r})"

    @property
    def mT(self) -> "QuantizedWeight":
        parts = self.data, self.scale, self.global_scale
        return QuantizedWeight(self.format, *parts, zero_point=self.zero_point, transposed=not self.transposed)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """Those of the data and of all scales and zero points."""
        return sum(part.nbytes for part in _parts(self)[0])

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"moe_ops.QuantizedWeight: to() takes a device, got {device}; see dequantize(dtype)")
        global_scale = None if self.global_scale is None else self.global_scale.to(device)
        zero_point = None if self.zero_point is None else self.zero_point.to(device)
        parts = self.data.to(device), self.scale.to(device), global_scale
        return QuantizedWeight(self.format, *parts, zero_point=zero_point, transposed=self.transposed)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The dense weights, computed in fp32 an expert at a time, and rounded to `dtype`."""
        if dtype not in _FLOATS:
            raise TypeError(f"moe_ops.QuantizedWeight: dequantize() takes bf16, fp16, fp32 or fp64, got {dtype}")
        if self.transposed:
            return self.mT.dequantize(dtype).mT
        dense = self.data.new_empty(self.shape, dtype=dtype)
        for expert in range(dense.shape[0]):
            dense[expert] = self._matrix(expert, dtype)
        return dense


def quantize_weight(dense: Tensor, format: str) -> QuantizedWeight:
    """Round `dense` `[E, out, in]` to the nearest values of a format, with its usual block, an expert at a time."""
    coding = _coding_of("quantize_weight", format)
    _check_part("quantize_weight", "dense", dense, _FLOATS, dense)
    if dense.ndim != 3 or dense.shape[0] == 0:
        raise ValueError(f"moe_ops.quantize_weight: dense must be [E, out, in] with E > 0, got {[*dense.shape]}")
    if dense.shape[2] % coding.packing:
        raise ValueError(
            f"moe_ops.quantize_weight: the format {format!r} packs {coding.packing} weights together, so the last "
            f"size of dense must be a multiple of that, got {[*dense.shape]}"
        )
    experts = [coding.encode(matrix) for matrix in dense.detach()]
    return QuantizedWeight(format, *[torch.stack(parts) for parts in zip(*experts, strict=True)])


def _parts(w: QuantizedWeight) -> tuple[list[Any], Any]:
    return [w.data, w.scale] + ([] if w._extra is None else [w._extra]), [w.format, w.transposed]


def _named_parts(w: QuantizedWeight) -> tuple[list[Any], Any]:
    parts, context = _parts(w)
    names = "data", "scale", "global_scale" if w.zero_point is None else "zero_point"
    return list(zip(map(_pytree.GetAttrKey, names), parts, strict=False)), context


def _from_parts(parts: Any, context: Any) -> QuantizedWeight:
    """Unchecked, as a tree's leaves may be anything."""
    w = object.__new__(QuantizedWeight)
    Encoded.__init__(w, context[0], *parts, transposed=context[1])
    return w


# An exported program can then take one as an input, and be saved.
_pytree.register_pytree_node(
    QuantizedWeight,
    _parts,
    _from_parts,
    serialized_type_name="moe_ops.QuantizedWeight",
    flatten_with_keys_fn=_named_parts,
)
