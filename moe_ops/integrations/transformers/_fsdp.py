"""Gives FSDP2 of torch 2.11 what later releases have: it shards integer parameters, and never casts them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _FrozenIntegers(TorchFunctionMode):
    """FSDP makes each shard a trained parameter before it freezes it, which an integer tensor refuses."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return function(*args, **(kwargs or {}))


def _freezing(method: Callable[..., None], parameter_of: Callable[..., Tensor]) -> Callable[..., None]:
    @functools.wraps(method)
    def frozen(*args: Any, **kwargs: Any) -> None:
        parameter = parameter_of(*args)
        if parameter.is_floating_point() or parameter.is_complex():
            return method(*args, **kwargs)
        with _FrozenIntegers():
            return method(*args, **kwargs)

    return frozen


@functools.cache
def shard_integers() -> None:
    if torch.__version__ >= "2.12.0a0" or not torch.distributed.is_available():
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    kind: Any = _fsdp_param.FSDPParam
    choose_dtypes = kind.init_dtype_attrs

    def init_dtype_attrs(self: Any, *args: Any, **kwargs: Any) -> None:
        choose_dtypes(self, *args, **kwargs)
        if not self.orig_dtype.is_floating_point:
            self.param_dtype = None

    kind.init_dtype_attrs = init_dtype_attrs
    kind._init_sharded_param = _freezing(kind._init_sharded_param, lambda self, parameter, *rest: parameter)
    kind.to_sharded_post_forward = _freezing(kind.to_sharded_post_forward, lambda self: self.sharded_param)
