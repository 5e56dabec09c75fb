"""A patched module is pickled as the stock one, with the public calls that patch it again when it is loaded."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Redo = tuple[Mapping[str, Any], Sequence[Callable[[], Any]]]


class Unstored:
    """What a patch keeps among a module's attributes. A copy of the module has a copy of it, and a pickle does not."""

    module: Any

    def redo(self) -> Redo:
        """The stock values of the attributes that the patch has set (`None` if absent), and the calls that redo it."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled, (self.module, *self.redo())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unstored":
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


class _Loading:
    """Stands in for one module's `__setstate__`, which is pickle's last step in loading that module."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.attributes: dict[str, Any] = {}
        self.calls: list[Callable[[], Any]] = []

    def __call__(self, state: dict[str, Any]) -> None:
        del vars(self.module)["__setstate__"]
        absent = {name for name, value in self.attributes.items() if value is None}
        stock = {name: value for name, value in (state | self.attributes).items() if value is not self}
        self.module.__setstate__({name: value for name, value in stock.items() if name not in absent})
        for call in self.calls:
            call()


def unpickled(module: Any, attributes: Mapping[str, Any], calls: Sequence[Callable[[], Any]]) -> object:
    """Pickle calls this while `module` is still empty. The attribute that holds the result is dropped."""
    loading = vars(module).setdefault("__setstate__", _Loading(module))
    loading.attributes.update(attributes)
    loading.calls.extend(calls)
    return loading
