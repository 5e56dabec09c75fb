"""Trial runs. What another library's code computes is learnt by running it on small tensors, never from its name."""

import functools
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._declining import Declined

_Result = TypeVar("_Result")


def run_trial(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Whatever it raises becomes `Declined`. A new thread is free of the caller's tracing, modes and autocast."""
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args, **kwargs).result()
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"a trial run failed with {error!r}") from error


def trial(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Makes a function a `run_trial` that remembers its results. Its arguments must cover all that it depends on."""
    return functools.cache(functools.wraps(function)(functools.partial(run_trial, function)))


def random_tensors() -> Callable[..., Tensor]:
    """A `torch.randn` that gives the same values in each trial, and leaves the user's generator alone."""
    return functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


class StandIn:
    """Takes the place of `self` for a module of the class `kind` that has the attributes `names`.

    It has a value only if the module has one by that name. Reading any other attribute of the module ends the trial,
    even through `getattr` with a default: the code then depends on something that the trial does not cover.
    """

    def __init__(self, kind: type, names: Collection[str], /, **values: Any) -> None:
        self.__kind, self.__names = kind, names
        vars(self).update({name: value for name, value in values.items() if name in names})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `super()`."""
        return self.__kind

    def __getattr__(self, name: str) -> Any:
        if name in self.__names:
            raise Declined(f"{self.__kind.__name__} reads its `{name}`, whose meaning moe_ops does not know")
        raise AttributeError(name)
