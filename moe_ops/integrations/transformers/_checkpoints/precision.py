"""Keeps the tensors that a checkpoint stores in more bits than its others, such as a router's selection bias."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._weights import uses_interface

# An empty buffer in the dtype of the activations, which follows a cast of the model.
_LIKE = "_activations_like"


def _routers(model: nn.Module) -> tuple[str, ...]:
    """How the names of their tensors begin."""
    blocks = [path for path, each in model.named_modules() if any(map(uses_interface, each.children()))]
    return tuple(f"{path}.{name}." for path in blocks for name in ("gate", "router"))


def _selects(key: str, routers: tuple[str, ...]) -> bool:
    """Whether it is a selection bias, of a router or of the block around one."""
    return key.endswith("_bias") and (key.startswith(routers) or f"{key.rpartition('.')[0]}.gate." in routers)


def usual_dtype(model: Any, dtypes: dict[str, torch.dtype]) -> torch.dtype | None:
    """That of the embeddings, or else of the largest dense tensor."""
    wanted = model.state_dict(keep_vars=True)
    floats = [key for key, dtype in dtypes.items() if dtype.is_floating_point and dtype.itemsize > 1 and key in wanted]
    embeddings = getattr(model.get_input_embeddings(), "weight", None)
    key = max(floats, key=lambda key: (wanted[key] is embeddings, wanted[key].numel()), default=None)
    return None if key is None else dtypes[key]


def wider_tensors(model: Any, dtypes: dict[str, torch.dtype], dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Which of the tensors that have these `dtypes` keep them in a model of `dtype`.

    A selection bias always does: it is large beside the differences that choose the experts.
    """
    usual, routers = usual_dtype(model, dtypes) or dtype, _routers(model)
    bytes_of = lambda key: max(dtype.itemsize, 0 if _selects(key, routers) else usual.itemsize)  # noqa: E731
    return {key: own for key, own in dtypes.items() if own.is_floating_point and own.itemsize > bytes_of(key)}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _cast_inputs(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """To the dtype of the module's weight, or else of the activations."""
    dtype = getattr(module, "weight", getattr(module, _LIKE)).dtype
    return tuple(_cast(each, dtype) for each in args), {name: _cast(each, dtype) for name, each in kwargs.items()}


def _cast_output(module: Any, args: Any, output: Any) -> Any:
    dtype = getattr(module, _LIKE).dtype
    return (_cast(output[0], dtype), *output[1:]) if type(output) is tuple else _cast(output, dtype)


def keep_wider(model: Any, kept: dict[str, torch.dtype], dtype: torch.dtype) -> None:
    """Gives an empty model's tensors these dtypes, and keeps the wider results from layers that would refuse them.

    A layer with such a weight computes in its dtype. Only a router and the head also return that.
    """
    routers, head, plan = _routers(model), model.get_output_embeddings(), model._get_dtype_plan(dtype)
    before, after = set[Any](), set[Any]()
    for key, wide in kept.items():
        path, _, name = key.rpartition(".")
        module, tensor = model.get_submodule(path), model.get_parameter_or_buffer(key)
        # A model that asks for fp32 handles it itself.
        if tensor.dtype == wide or any(pattern in key for pattern in plan):
            continue
        if "Conv" in type(module).__name__ or (name != "weight" and tensor.squeeze().ndim > 1):
            warnings.warn(f"moe_ops rounds {key} to {dtype}: its layer multiplies in one dtype", stacklevel=2)
            continue
        tensor.data = tensor.data.to(wide)
        if _selects(key, routers):
            continue
        if name in ("weight", "bias") and isinstance(getattr(module, "weight", None), Tensor):
            for each in module.parameters(recurse=False):
                each.data = each.data.to(wide)
            before.add(module)
        before |= {each for each in module.children() if isinstance(each, nn.Linear)}
        if router := next((each for each in routers if key.startswith(each)), None):
            block = model.get_submodule(router.rsplit(".", 2)[0])
            before |= {each for own, each in block.named_children() if own == "shared_experts"}
        elif module is not head:
            after.add(module)
    for module in before | after:
        module.register_buffer(_LIKE, torch.empty(0, dtype=dtype), persistent=False)
    for module in before:
        module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
    for module in after:
        module.register_forward_hook(_cast_output)
