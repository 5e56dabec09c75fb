"""Repairs that let Inductor's generated kernels run in Triton's interpreter."""

import warnings

import numpy as np
import torch
import torch.utils._triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from moe_ops._runtime.interpreter import repair as repair_arithmetic

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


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
    repair_arithmetic()
    _repair_atomics()
    _supply_libdevice()
    torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
    warnings.filterwarnings("ignore", "Could not find an active CPU backend")
