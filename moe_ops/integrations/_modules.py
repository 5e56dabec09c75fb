"""What other libraries put around a module (FSDP's and PEFT's wrappers, and hooks), and twins of a module."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ._declining import name_of
from ._hub_kernels import is_hub_kernel

Hooks = dict[int, Callable[..., Any]]


def without_fsdp(module: Any) -> Any:
    return without_fsdp(module.module) if name_of(type(module)).endswith(".FullyShardedDataParallel") else module


def unwrapped(module: Any) -> Any:
    """The module inside FSDP's and PEFT's wrappers."""
    module = without_fsdp(module)
    children = module._modules
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else unwrapped(inner)


def copies_of(module: Any) -> list[Any]:
    """The module itself, or each copy of it that PEFT's `modules_to_save` may call."""
    module = without_fsdp(module)
    if "modules_to_save" in module._modules:
        return [without_fsdp(each) for each in (module.original_module, *module.modules_to_save.values())]
    return [module]


def shallow_copy(module: Any, **replaced: Any) -> Any:
    """It has attributes of its own, but shares their values. These take the place of any child of the same name."""
    copied = object.__new__(type(module))
    copied.__dict__.update(module.__dict__, **replaced)
    return copied


def with_stand_ins(module: Any, parameters: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """A twin that has new leaves of autograd's graph, on the same memory, for these parameters. And those leaves."""
    leaves: dict[int, Tensor] = {id(each): nn.Parameter(each.detach()) for each in parameters}

    def twin_of(part: Any) -> Any:
        twin = part._replicate_for_data_parallel()
        twin._parameters = {name: leaves.get(id(each), each) for name, each in part._parameters.items()}
        twin._modules = {name: None if each is None else twin_of(each) for name, each in part._modules.items()}
        return twin

    return twin_of(module), list(leaves.values())


def output_hooks(module: Any) -> list[Hooks]:
    """The tables of the hooks that see the module's output or that output's gradient, the global ones included."""
    return [
        *(module._forward_hooks, module._backward_hooks, module._backward_pre_hooks),
        *(torch_module._global_forward_hooks, torch_module._global_backward_hooks),
        torch_module._global_backward_pre_hooks,
    ]


def has_input_hooks(module: Any) -> bool:
    return bool(module._forward_pre_hooks) or bool(torch_module._global_forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(torch_module._has_any_global_hook())


def are_bare(*modules: Any) -> bool:
    """Whether each has neither a hook nor a `forward` of its own, so that skipping its call skips only its class's."""
    for each in modules:
        is_hooked = each._forward_pre_hooks or each._forward_hooks or each._backward_pre_hooks or each._backward_hooks
        if is_hooked or ("forward" in each.__dict__ and not is_hub_kernel(each, each.__dict__["forward"])):
            return False
    return True
