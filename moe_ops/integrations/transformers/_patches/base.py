"""What a patch is, and what several of them check."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from ..._declining import Declined
from ..._modules import copies_of, unwrapped
from ..._patching import Undo, Wrapper, check_forward, is_patched, patch_forward, unpatch_forwards
from .._compat import is_stock
from .._weights import is_dense

# A module, and the kind and the wrapper of a patch of its `forward`.
Part = tuple[Any, str, Wrapper]


class Patch(NamedTuple):
    """One change to a model. Only `apply` changes anything, and it does not fail on modules that `check` has passed."""

    # Its name in the report and in `exclude`.
    kind: str
    # From the model: the modules that get a line in the report, by their names.
    find: Callable[[Any], dict[str, Any]]
    # From the model and one of those: what it will run on. Raises `Declined` with the reason why it stays stock.
    check: Callable[[Any, Any], str]
    # From the model and the modules that have passed: the undo, or `None` if the model had the change already.
    # A copy of the model gets a deep copy of the undo, so that is no closure.
    apply: Callable[[Any, list[Any]], Undo | None]
    # A user can make and end some changes without `optimize`. Whether the model still has this one, and whether the
    # user has made it.
    is_on: Callable[[Any], bool] = lambda model: True
    is_users: Callable[[Any], bool] = lambda model: False
    # Raises `Declined` with a reason that holds for all of the model's modules.
    check_all: Callable[[Any], None] = lambda model: None


def check_unquantised(module: Any) -> None:
    if not all(map(is_dense, module.parameters())):
        raise Declined("its weights are quantised in a way that is not supported")


def check_stock(module: Any, kind: str) -> None:
    """Raises `Declined` unless the module runs transformers' own code on unquantised weights."""
    check_forward(module, kind)
    check_unquantised(module)
    if not is_stock(type(module).forward):
        raise Declined(f"{type(module).__name__} does not have one of transformers' own forwards")


def find_outermost(model: nn.Module, matches: Callable[[Any, str, Any], bool], prefix: str = "") -> dict[str, Any]:
    """The modules that match, with their wrappers. `matches` gets the parent, the name there, and the bare module."""
    found: dict[str, Any] = {}
    for name, child in model.named_children():
        is_match = matches(model, name, unwrapped(child))
        found |= {prefix + name: child} if is_match else find_outermost(child, matches, f"{prefix}{name}.")
    return found


def patch_parts(model: Any, parts: list[Part]) -> Undo:
    for part in parts:
        patch_forward(*part)
    return functools.partial(unpatch_forwards, model, *{kind for _, kind, _ in parts})


@contextlib.contextmanager
def lying_around(module: Any, kind: str, wrapper: Wrapper) -> Iterator[None]:
    """A patch that is made in this block lies around that kind, even if only a later `optimize` turns that kind on."""
    is_on = is_patched(module, kind)
    patch_forward(module, kind, wrapper)
    yield
    if not is_on:
        unpatch_forwards(module, kind)


def unmark(model: Any, mark: str) -> None:
    for module in model.modules():
        vars(module).pop(mark, None)


def replacing(
    kind: str,
    find: Callable[[Any], dict[str, Any]],
    wrapper_for: Callable[[Any], Wrapper],
    runs_on: str,
    others: Callable[[Any], list[Part]] = lambda model: [],
) -> Patch:
    """A patch that replaces the `forward` of single modules. `wrapper_for` raises `Declined` if it has none for one.

    `others` finds the parts that are patched with them, and get no line in the report.
    """

    def parts(module: Any) -> Iterator[Part]:
        for each in map(unwrapped, copies_of(module)):
            check_stock(each, kind)
            yield each, kind, wrapper_for(each)

    def check(model: Any, module: Any) -> str:
        list(parts(module))
        return runs_on

    def apply(model: Any, passed: list[Any]) -> Undo:
        return patch_parts(model, [*itertools.chain(*map(parts, passed)), *others(model)])

    return Patch(kind, find, check, apply)
