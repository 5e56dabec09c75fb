"""The two things that this package changes in other libraries, each with its undo: an attribute of a class or of a
Python module, for the whole process, and the `forward` of one `nn.Module`.

A patched `nn.Module` keeps its class, parameters, hooks and state-dict keys. Its `forward` is a plain method that finds
all its state in the module that it is called on, so that a copy or a replica never runs the original.
"""

import functools
import inspect
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from ._declining import Arguments, Declined, warn_once
from ._hub_kernels import is_hub_kernel, sparing
from ._pickling import Redo, Unstored

Undo = Callable[[], None]
# It is called as `(stock, module, args, kwargs)`, and `stock(module, *args, **kwargs)` is what would run without it.
Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]

_STATE, _REPLICATE = "_moe_ops_forwards", "_replicate_for_data_parallel"
# A call may patch a module that has joined the model since, and two threads may call at once.
_LOCK = threading.RLock()


def patch_attributes(owner: Any, **values: Any) -> Undo:
    """The undo spares an attribute that something else has replaced since."""
    before = {name: vars(owner).get(name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)

    def undo() -> None:
        for name, stock in before.items():
            if vars(owner).get(name) is values[name]:
                delattr(owner, name) if stock is None else setattr(owner, name, stock)

    return undo


class LibraryPatch:
    """A change to a library that all models share. It is made once, however many ask for it."""

    def __init__(self, change: Callable[[], Sequence[Undo]]) -> None:
        """`change` may raise `Declined`, having changed nothing."""
        self.change, self.is_kept = change, False
        self.undos: list[Undo] = []

    def apply(self, *, keep: bool = False) -> None:
        """With `keep`, it stays for the rest of the process."""
        with _LOCK:
            self.undos = self.undos or list(self.change())
            self.is_kept |= keep

    def undo(self) -> None:
        with _LOCK:
            while self.undos and not self.is_kept:
                self.undos.pop()()


# By the class whose patched modules they keep from transformers' kernels.
SPARINGS: dict[type, LibraryPatch] = {}


def _spare(kind: type) -> None:
    def change() -> list[Undo]:
        return [patch_attributes(kind, kernel_condition=sparing(kind, lambda module: _STATE in vars(module)))]

    SPARINGS.setdefault(kind, LibraryPatch(change)).apply()


class _Active(NamedTuple):
    wrapper: Wrapper
    # The function that was bound to the module for this patch, and its class's `forward` at the time.
    function: Callable[..., Any]
    stock: Callable[..., Any]


class _Unbound(NamedTuple):
    """A `forward` that holds its module in some other way than a method does."""

    forward: Callable[..., Any]

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


class _Forwards(Unstored):
    """A module's patches by their kind, and the instance's own forwards that lie under them."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.active: dict[str, _Active] = {}
        # An entry outlives its patch if something has wrapped our function since, and may still call it.
        self.inner: dict[str, Callable[..., Any]] = {}
        # The kernel from the Hub that the patches have displaced.
        self.displaced: Callable[..., Any] | None = None

    def redo(self) -> Redo:
        return {_slot(self.module): foreign_forward(self.module), _REPLICATE: None}, ()


def _slot(module: Any) -> str:
    """accelerate's device hooks call `_old_forward`, and put it back when they are removed."""
    wrapper = getattr(vars(module).get("forward"), "func", None)
    return "_old_forward" if getattr(wrapper, "__module__", None) == "accelerate.hooks" else "forward"


@functools.cache
def _function(kind: str, key: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """`key` finds the instance's own forward that it wraps. Without one, the layers of a model share a function."""

    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        state, inner = module.__dict__.get(_STATE), type(module).forward
        if state is not None:
            inner = state.inner.get(key, inner) if key else inner
            if kind in state.active:
                return state.active[kind].wrapper(inner, module, args, kwargs)
        return inner(module, *args, **kwargs)

    # Dynamo limits the compilations of each code object, so these functions do not share one.
    forward.__code__ = forward.__code__.replace(co_name="forward_" + kind.replace(" ", "_"))
    # `Trainer` and `generate` read the signature. To take its autocast off, accelerate follows `__wrapped__` to the
    # end, so that must lead to a function of ours too.
    vars(forward).update(__signature__=inspect.signature(stock), moe_ops_patch=(kind, key))
    vars(forward).update({"__wrapped__": _function(kind, "", stock)} if key else {})
    return forward


def _patch_in(function: Any) -> tuple[str, str] | None:
    """The kind and the key of one of our functions. `functools.wraps` copies them to others."""
    is_ours = isinstance(function, FunctionType) and function.__globals__ is globals()
    return vars(function).get("moe_ops_patch") if is_ours else None


def _method_of(module: Any, value: Any) -> Any:
    """Its function, if the value is a method that is bound to this module."""
    return value.__func__ if isinstance(value, MethodType) and value.__self__ is module else None


def _under(module: Any, key: str) -> Any:
    inner = vars(module)[_STATE].inner.get(key) if _STATE in vars(module) else None
    return inner and (inner.forward if isinstance(inner, _Unbound) else MethodType(inner, module))


def foreign_forward(module: Any) -> Any:
    """What other code has put in the place of the `forward` of the module's class, or `None`."""
    forward = vars(module).get(_slot(module))
    while patch := _patch_in(_method_of(module, forward)):
        forward = _under(module, patch[1])
    return None if _method_of(module, forward) is type(module).forward or is_hub_kernel(module, forward) else forward


def _held_by(module: Any, outer: Any, declared: bool) -> list[Any]:
    if (patch := _patch_in(outer)) is not None:
        return [_under(module, patch[1]) or type(module).forward]
    if isinstance(outer, MethodType):
        is_of_another = isinstance(outer.__self__, nn.Module) and outer.__self__ is not module
        return [] if is_of_another else [outer.__func__]
    held = [getattr(outer, "__wrapped__", None)]
    if declared:
        return held
    if isinstance(outer, FunctionType):
        cells = [cell.cell_contents for cell in outer.__closure__ or () if cell != CellType()]  # some may be empty
        return [*held, *cells, *(outer.__defaults__ or ())]
    return [*held, outer.func, *outer.args] if isinstance(outer, functools.partial) else [*held, *vars(outer).values()]


def _functions_in(module: Any, declared: bool) -> Iterator[Any]:
    """The module's `forward`, and what that wraps."""
    pending, seen = [vars(module).get(_slot(module), type(module).forward)], {}
    while pending:
        each = pending.pop()
        is_wrapper = callable(each) and hasattr(each, "__dict__") and not isinstance(each, nn.Module | type)
        if is_wrapper and id(each) not in seen:
            seen[id(each)] = each
            yield each
            pending += _held_by(module, each, declared)


def wraps_stock(module: Any, *, declared: bool = False) -> bool:
    """Whether the module's `forward` is its class's or a wrapper of that: any that holds it, or by `__wrapped__`."""
    stock = inspect.unwrap(type(module).forward)
    return any(each is stock for each in _functions_in(module, declared))


def _our_function(module: Any, kind: str) -> Any:
    return next((each for each in _functions_in(module, False) if (_patch_in(each) or "-")[0] == kind), None)


def check_forward(module: Any, kind: str) -> None:
    """Raises `Declined` unless a patch of this kind would take the place of the class's `forward`, and of no other."""
    function = _our_function(module, kind)
    if foreign_forward(module) is not None and (function is None or function.moe_ops_patch[1]):
        raise Declined(f"the forward of its {type(module).__name__} has been replaced")


@functools.wraps(getattr(nn.Module, _REPLICATE))
def _replicate(module: Any) -> Any:
    """`DataParallel` copies a module's attributes as they are, with the methods still bound to the original."""
    replica = getattr(type(module), _REPLICATE)(module)
    for name, value in vars(module).items():
        if function := _method_of(module, value):
            vars(replica)[name] = MethodType(function, replica)
    return replica


def patch_forward(module: Any, kind: str, wrapper: Wrapper, *, outermost: bool = False) -> None:
    """Patching a module again changes the wrapper where it is, under any that others have added since.

    With `outermost` it goes around those, and is then called a second time within them.
    """
    with _LOCK:
        state = vars(module).setdefault(_STATE, _Forwards(module))
        vars(module)[_REPLICATE] = MethodType(_replicate, module)
        function, slot, key = _our_function(module, kind), _slot(module), ""
        inner = vars(module).get(slot)
        method = _method_of(module, inner)
        if function is None or (outermost and method is not function):
            if is_hub_kernel(module, inner):
                state.displaced = method
            elif inner is not None and method is not type(module).forward:
                key = uuid.uuid4().hex
                state.inner[key] = method or _Unbound(inner)
            function = _function(kind, key, type(module).forward)
            vars(module)[slot] = MethodType(function, module)
        state.active[kind] = _Active(wrapper, function, type(module).forward)
        if hasattr(type(module), "kernel_layer_name"):
            _spare(type(module))


def unpatch_forwards(model: nn.Module, *kinds: str) -> None:
    """Undoes these kinds on every module of the model, including those that were copied since they were patched."""
    with _LOCK:
        for module in model.modules():
            if (state := vars(module).get(_STATE)) is None:
                continue
            state.active = {kind: patch for kind, patch in state.active.items() if kind not in kinds}
            slot = _slot(module)
            while (patch := _patch_in(_method_of(module, vars(module).get(slot)))) and patch[0] not in state.active:
                former = state.displaced or type(module).forward
                vars(module)[slot] = _under(module, patch[1]) or MethodType(former, module)
                if state.inner.pop(patch[1], None) is None and slot == "forward" and state.displaced is None:
                    del module.forward
            if not (state.active or state.inner):
                del vars(module)[_STATE], vars(module)[_REPLICATE]


def is_patched(module: Any, kind: str) -> bool:
    return _STATE in module.__dict__ and kind in module.__dict__[_STATE].active


def is_in_effect(module: Any, kind: str) -> bool:
    """Whether a call of the module reaches this patch, and the patch the `forward` that it replaces."""
    if runs_alone(module, kind):
        return True
    if not is_patched(module, kind) or (function := _our_function(module, kind)) is None:
        return False
    return not function.moe_ops_patch[1] and type(module).forward is vars(module)[_STATE].active[kind].stock


def own_function(module: Any) -> Any:
    """The function of the module's `forward`, under accelerate's device hooks. Dynamo can trace this."""
    own = module.__dict__.get("_old_forward", module.__dict__.get("forward", type(module).forward))
    return own.__func__ if isinstance(own, MethodType) else own


def runs_alone(module: Any, kind: str) -> bool:
    """Whether the module has this patch, nothing has wrapped it, and its class is as it was. Dynamo can trace this."""
    patch = module.__dict__[_STATE].active.get(kind) if _STATE in module.__dict__ else None
    return patch is not None and own_function(module) is patch.function and type(module).forward is patch.stock


@functools.cache
def replacement(ours: Callable[..., Any], verified: Callable[..., Any], *names: str) -> Wrapper:
    """Runs `ours(module, *arguments)` in place of the `forward` that it was found to reproduce, and of no other.

    `names` are those of the arguments. A call for which `ours` raises `Declined` runs the stock code too.
    """
    known = Arguments(verified, names, skip=1)
    usual, declined = known.usual, f"moe_ops leaves a call to {verified.__qualname__}, because "

    def wrapper(stock: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if stock is verified:
            try:
                return ours(module, *(args if len(args) == usual and not kwargs else known(args, kwargs)))
            except Declined as reason:
                warn_once(declined + reason.args[0])
        return stock(module, *args, **kwargs)

    return wrapper
