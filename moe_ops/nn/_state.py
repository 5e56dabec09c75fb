"""State that is not trained, and that casts, wrappers and loaders must leave intact."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from .._ops.common.dtensor import is_dtensor
from .._runtime.dtypes import sum_dtype

_TRACKER = ModuleTracker()
# On the CPU, two threads' additions in place could lose one of them.
_ADDING = threading.Lock()


def _add_once(total: Tensor, counts: Tensor) -> None:
    if not _TRACKER.is_bw:
        with _ADDING:
            total.add_(counts)


# Compiled code, and a CUDA graph, would replay the answer of the pass in which they were recorded.
_add_once_op = torch.library.custom_op(
    "moe_nn::add_once", _add_once, mutates_args=["total"], tags=[torch.Tag.cudagraph_unsafe]
)


def add_once(total: Tensor, counts: Tensor) -> None:
    """Adds in place, unless this is activation checkpointing's repeat of a call during backward."""
    if not torch.compiler.is_compiling():
        return _add_once(total, counts)
    from .._runtime.tracing import is_exporting

    # An exported program may write only to buffers.
    if not is_exporting():
        _add_once_op(total, counts)


def outside_inference_mode() -> contextlib.AbstractContextManager[Any]:
    """State that is made in inference mode could not be updated afterwards."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)


def _fits(given: Any, own: Tensor) -> bool:
    return isinstance(given, Tensor) and (given.shape, is_dtensor(given), given.is_meta) == (
        own.shape,
        is_dtensor(own),
        False,
    )


class LoadsWhole(torch.nn.Module):
    """A module that is as it was if `load_state_dict` raises. PyTorch would keep the entries that fit."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        own = {name: each for name, each in self.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
        if not isinstance(state_dict, Mapping) or (
            (own.keys() == state_dict.keys() or not strict)
            and all(_fits(state_dict[name], each) for name, each in own.items() if name in state_dict)
        ):
            return super().load_state_dict(state_dict, strict, assign)
        # A hook may yet make the entries fit, so only trying tells.
        before = own if assign else {name: each.detach().clone() for name, each in own.items()}
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except Exception:
            super().load_state_dict(before, False, assign)
            raise


def _before_state_dict(module: "WideBuffer", *_: Any) -> None:
    module._wide_buffer()


class WideBuffer(LoadsWhole):
    """A module whose buffer `_buffer_name` keeps its values, in fp32 or wider, whatever is done to the module.

    FSDP1 and some loaders cast a buffer without a word to its module. `_values` shares the buffer's storage, and so
    still has the unrounded values afterwards. It also keeps them while the buffer is on the meta device.
    """

    _buffer_name: str
    _values: Tensor | None

    def _register_wide_buffer(self, values: Tensor | None, device: torch.device) -> None:
        self._values = None if values is None or values.is_meta else values.detach()
        self.register_buffer(self._buffer_name, None)
        if values is not None:
            setattr(self, self._buffer_name, values.to(device, copy=True))
        self.register_state_dict_pre_hook(_before_state_dict)
        self.register_load_state_dict_pre_hook(_before_state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_values" not in state:  # older pickles hold only the buffer
            buffer = getattr(self, self._buffer_name)
            self._register_wide_buffer(buffer, torch.device("cpu") if buffer is None else buffer.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self._buffer_name and isinstance(value, Tensor) and value.is_floating_point():
            value = value.to(sum_dtype(value.dtype))
            if not value.is_meta:
                self._values = value.detach()
        super().__setattr__(name, value)

    def _wide_buffer(self) -> Tensor | None:
        """The buffer, with any cast to 16 bits undone."""
        buffer = getattr(self, self._buffer_name)
        if buffer is None:
            return None
        if torch.compiler.is_compiling():
            return self._unrounded(buffer)
        with torch.inference_mode(False):
            if buffer.element_size() < 4:
                setattr(self, self._buffer_name, self._unrounded(buffer))
            elif isinstance(self._values, Tensor) and self._values.device != buffer.device:
                setattr(self, self._buffer_name, buffer)
        return getattr(self, self._buffer_name)

    def _unrounded(self, buffer: Tensor) -> Tensor:
        if buffer.element_size() >= 4 or self._values is None:
            return buffer.to(sum_dtype(buffer.dtype))
        # An element that has been written since the cast keeps what was written.
        values = self._values.to(buffer.device, torch.float32)
        return torch.where(values.to(buffer.dtype) == buffer, values, buffer)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The buffer takes only its device and dtype from `fn`, which may round it or, in `to_empty`, wipe it."""
        before = self._wide_buffer()
        super()._apply(fn, *args, **kwargs)
        after = getattr(self, self._buffer_name)
        if before is not None and after is not before:
            values = self._values if before.is_meta else before
            dtype = sum_dtype(after.dtype)
            # Values that were never known must not pass for real ones.
            kept = torch.full_like(after, math.nan, dtype=dtype) if values is None else values.to(after.device, dtype)
            setattr(self, self._buffer_name, kept)
        return self
