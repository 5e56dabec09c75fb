"""Finds hooks that would meet the logits, which a fused call does not have."""

from collections.abc import Callable
from typing import Any

from torch.nn.modules import module as torch_module

from ..._runtime.compat import guarded
from ._calls import NotUnderstood

# Their hooks move weights and tensors about, whatever the tensors hold.
_INDIFFERENT = ("accelerate.", "deepspeed.", "torch.distributed.fsdp.", "torch.utils.module_tracker")


def _unlisted_hook() -> None:
    """Stands for hooks that cannot be listed."""


@guarded(lambda module: [{0: _unlisted_hook}])
def hook_tables(module: Any) -> list[dict[int, Callable[..., Any]]]:
    """The module's hooks on its output and on that output's gradient."""
    return [module._forward_hooks, module._backward_hooks, module._backward_pre_hooks]


@guarded(lambda: [{0: _unlisted_hook}])
def _global_tables() -> list[dict[int, Callable[..., Any]]]:
    return [
        torch_module._global_forward_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    ]


def check_hooks(module: Any) -> None:
    device_hook = vars(module).get("_hf_hook")
    device_hooks = [] if device_hook is None else getattr(device_hook, "hooks", [device_hook])
    hooks = [hook for table in (*hook_tables(module), *_global_tables()) for hook in table.values()]
    for hook in (*hooks, *device_hooks):
        function = getattr(hook, "func", hook)
        if not (getattr(function, "__module__", None) or "").startswith(_INDIFFERENT):
            name = getattr(function, "__qualname__", type(function).__qualname__)
            raise NotUnderstood(f"the hook {name} on its {type(module).__name__} may read or change the logits")
