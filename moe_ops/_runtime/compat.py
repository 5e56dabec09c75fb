"""Private parts of PyTorch outside its compiler. CI runs them on every supported release."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree


def has_unsupported_derivative(tensor: Tensor) -> bool:
    """PyTorch would drop a tangent without a word, and so report a derivative of zero."""
    if torch._C._are_functorch_transforms_active():
        functorch = torch._C._functorch
        differentiating = (functorch.TransformType.Grad, functorch.TransformType.Jvp)
        if any(level.key() in differentiating for level in functorch.get_interpreter_stack()):
            return tensor.is_floating_point()
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def concrete(size: Any) -> Any:
    """The value that a symbolic size has in the call being traced, if it has one. Reading it adds no guard."""
    hint = getattr(size.node, "hint", None) if isinstance(size, torch.SymInt) else None
    return size if hint is None else hint


def register_tuples(*kinds: type) -> None:
    """Lets an exported program that takes or returns these named tuples be saved."""
    for kind in kinds:
        _pytree._register_namedtuple(kind, serialized_type_name=f"moe_ops.{kind.__name__}")


def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)


def version_of(tensor: Tensor) -> object:
    """It stays equal only while nothing writes to the tensor."""
    return tensor._version


def next_node() -> int:
    """The number of the next autograd node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def running_node() -> int | None:
    """The number of the node that backward is running in this thread."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@functools.cache
def _extra_keys(device: torch.device) -> int:
    """The dispatch keys that an ordinary tensor on the device lacks, as bits."""
    with torch.inference_mode(False):
        return ~torch._C._dispatch_keys(torch.empty(0, device=device)).raw_repr()


def watcher(tensors: Sequence[Any]) -> str:
    """What needs the dispatcher to see a call on these. Empty for real, ordinary tensors on one device."""
    if torch._C._len_torch_dispatch_stack() or torch.overrides.has_torch_function(tensors):
        return "a mode or a tensor subclass watches it"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch._C._is_tracing():
        return "it is being transformed or traced"
    keys, device = 0, getattr(tensors[0], "device", None)
    for each in tensors:
        if not isinstance(each, Tensor) or each.device != device:
            return "its arguments are not all tensors on one device"
        keys |= torch._C._dispatch_keys(each).raw_repr()
    return "a tensor is not a dense one with data" if keys & _extra_keys(device) or tensors[0].is_meta else ""


@functools.cache
def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has the instructions with which PyTorch hands a 16-bit product to oneDNN."""
    if not torch.backends.mkldnn.is_available():
        return False
    ops = torch.ops.mkldnn
    return ops._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else ops._is_mkldnn_fp16_supported()


def is_in_backward() -> bool:
    """Also while a checkpoint repeats its forward."""
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def saved_tensors_hooks() -> Any:
    """The pair that is in force, or `None`. A new pair takes its place, and does not add to it."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def without_modes() -> Any:
    """A context whose ops no dispatch mode sees."""
    return torch._C._DisableTorchDispatch()
