"""Repairs that make Triton's interpreter compute as a GPU does. Without them it gives wrong values in silence."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl

from .guard import guarded

# numpy has none of these types, so the interpreter holds their bits as integers, and would add and round them as such.
_NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def _repair_narrow_floats(interpreter: Any) -> None:
    Builder, Handle, numpy_dtype = interpreter.InterpreterBuilder, interpreter.TensorHandle, interpreter._get_np_dtype
    dot, binary = Builder.create_dot, Builder.binary_op

    def decode(handle: Any) -> Any:
        dtype = _NARROW.get(handle.dtype.scalar)
        if dtype is None:
            return handle
        bits = torch.from_numpy(np.array(handle.data).view(f"i{dtype.itemsize}"))
        return Handle(bits.view(dtype).float().numpy(), tl.float32)

    def encode(handle: Any, kind: Any) -> Any:
        storage, dtype = numpy_dtype(kind), _NARROW.get(kind)
        if dtype is None:
            return Handle(handle.data.astype(storage), kind)
        values = torch.from_numpy(np.array(handle.data, dtype=np.float32))
        if dtype.itemsize == 1:  # conversions to fp8 saturate
            values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        bits = values.to(dtype).view(torch.int8 if dtype.itemsize == 1 else torch.int16)
        return Handle(bits.numpy().view(storage), kind)

    def decoded_binary(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(self, decode(left), decode(right), operation)
        # A comparison comes back labelled with its operands' type, and a scalar one would be broadcast as that.
        if result.data.dtype == bool:
            return Handle(result.data, tl.int1)
        return encode(result, left.dtype.scalar) if left.dtype.scalar in _NARROW else result

    Builder.binary_op = decoded_binary
    Builder.create_dot = lambda self, left, right, *rest: dot(self, decode(left), decode(right), *rest)
    Builder.cast_impl = lambda self, source, kind: encode(decode(source), kind.scalar)
    Builder.create_fp_to_fp = lambda self, source, kind, rounding: self.cast_impl(source, kind)
    Builder.get_bf16 = lambda self, value: encode(Handle(np.array([value], np.float32), tl.float32), tl.bfloat16)


def _repair_scalar_indexing(interpreter: Any) -> None:
    """numpy 2.4 no longer turns a one-element array into an int, which `range` needs."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _refuse() -> None:
    raise RuntimeError(
        "moe_ops cannot repair the arithmetic of this release of Triton's interpreter, which would give wrong values; "
        "unset TRITON_INTERPRET"
    )


@functools.cache
@guarded("its repairs of the interpreter", _refuse)
def repair() -> None:
    from triton.runtime import interpreter

    _repair_narrow_floats(interpreter)
    _repair_scalar_indexing(interpreter)
