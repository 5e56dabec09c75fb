"""All that differs between the releases of Gluon. `devices.GLUON_RELEASES` lists those that were checked on a GPU."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.language import debug_barrier

from ..._runtime.devices import triton_release

_RELEASE = triton_release()

if _RELEASE >= (3, 8):
    tma_load, tma_store, async_load = tma.async_load, tma.async_store, async_copy.async_load
else:
    tma_load, tma_store = tma.async_copy_global_to_shared, tma.async_copy_shared_to_global
    async_load = async_copy.async_copy_global_to_shared


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = buffer.reinterpret if _RELEASE >= (3, 9) else buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@builtin
def tma_add(target: Any, corner: Any, block: Any, _semantic: Any = None) -> None:
    if _RELEASE >= (3, 8):
        tma.async_atomic_add(target, corner, block, _semantic=_semantic)
    else:
        places = _semantic._convert_to_ir_values(corner, require_i64=False)
        _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, places, block.handle)


# From 3.8 on, Triton puts a barrier of its own before every arrival. `tests/kernels/shared_memory.py` checks for one.
_NEEDS_BARRIER = gl.constexpr(_RELEASE < (3, 8))


@gluon.jit
def arrive(barrier: gl.shared_memory_descriptor, pred: gl.tensor = True) -> None:
    """One thread arrives for its whole warpgroup, once all of that has come this far."""
    if _NEEDS_BARRIER:
        debug_barrier()
    mbarrier.arrive(barrier, pred=pred)
