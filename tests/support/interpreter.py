"""Repairs that make Triton's interpreter compute as a GPU does, and let Inductor's generated kernels run in it."""

import warnings

import numpy as np
import torch
import torch.utils._triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
# numpy has none of these types, so the interpreter holds their bits as integers, and would add and round them as such.
_NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def _decode(handle):
    dtype = _NARROW.get(handle.dtype.scalar)
    if dtype is None:
        return handle
    bits = torch.from_numpy(np.array(handle.data).view(f"i{dtype.itemsize}"))
    return Handle(bits.view(dtype).float().numpy(), tl.float32)


def _encode(handle, kind):
    storage = interpreter._get_np_dtype(kind)
    dtype = _NARROW.get(kind)
    if dtype is None:
        return Handle(handle.data.astype(storage), kind)
    values = torch.from_numpy(np.array(handle.data, dtype=np.float32))
    if dtype.itemsize == 1:  # conversions to fp8 saturate
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return Handle(values.to(dtype).view(torch.int8 if dtype.itemsize == 1 else torch.int16).numpy().view(storage), kind)


def _repair_narrow_floats():
    dot, binary = Builder.create_dot, Builder.binary_op

    def decoded_binary(self, left, right, operation):
        result = binary(self, _decode(left), _decode(right), operation)
        # A comparison comes back labelled with its operands' type, and a scalar one would be broadcast as that.
        if result.data.dtype == bool:
            return Handle(result.data, tl.int1)
        return _encode(result, left.dtype.scalar) if left.dtype.scalar in _NARROW else result

    Builder.binary_op = decoded_binary
    Builder.create_dot = lambda self, left, right, *rest: dot(self, _decode(left), _decode(right), *rest)
    Builder.cast_impl = lambda self, source, kind: _encode(_decode(source), kind.scalar)
    Builder.create_fp_to_fp = lambda self, source, kind, rounding: self.cast_impl(source, kind)
    Builder.get_bf16 = lambda self, value: _encode(Handle(np.array([value], np.float32), tl.float32), tl.bfloat16)


def _repair_scalar_indexing():
    """numpy 2.4 no longer turns a one-element array into an int, which `range` needs."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _repair_atomics():
    """Inductor passes an atomic a mask with fewer elements than its pointers, which the interpreter takes as it is."""
    atomic = Builder.create_atomic_rmw

    def broadcasting(self, operation, pointers, *rest):
        value, mask = (Handle(np.broadcast_to(each.data, pointers.data.shape).copy(), each.dtype) for each in rest[:2])
        return atomic(self, operation, pointers, value, mask, *rest[2:])

    Builder.create_atomic_rmw = broadcasting


def _supply_libdevice():
    """The interpreter has only stubs for the functions that Inductor's pointwise code calls."""

    def through_torch(function):
        def call(*tensors):
            values = [torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors]
            result = function(*values).numpy()
            kind = tl.int1 if result.dtype == bool else tensors[0].dtype
            shape = list(result.shape) if any(tensor.type.is_block() for tensor in tensors) else None
            return tl.tensor(Handle(result, kind), tl.block_type(kind, shape) if shape else kind)

        return call

    names = "ceil cos erf exp exp2 expm1 floor isinf isnan log log1p log2 pow rsqrt sin sqrt tanh"
    for name in names.split():
        setattr(libdevice, name, through_torch(getattr(torch, name)))


def repair():
    _repair_narrow_floats()
    _repair_scalar_indexing()
    _repair_atomics()
    _supply_libdevice()
    torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
    warnings.filterwarnings("ignore", "Could not find an active CPU backend")
