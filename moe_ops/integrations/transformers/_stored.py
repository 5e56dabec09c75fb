"""Opens models that moe_ops 0.1 pickled whole. It stored its patches, which are dropped here and made anew."""

import functools
import sys
from types import ModuleType
from typing import Any

from .._pickling import unpickled
from ._experts import FP8_OF
from ._loss.model import fuse_loss
from ._optimize import optimize
from ._register import register


class _Old:
    """Any of its objects, with the attributes that it had. As a hook it does nothing."""

    def __init__(self, *unused: Any) -> None:
        pass

    def __call__(self, *unused: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # That of a `functools.partial` starts with its function.
        vars(self).update(state if isinstance(state, dict) else {"func": state[0]})
        model = vars(self).get("model") or next(iter(vars(self).get("implementations", ())), [None])[0]
        if model is not None:
            unpickled(model, {}, [functools.partial(_migrate, model)])

    @property
    def forward(self) -> Any:
        """Pickle asks for this of the object that held a router's or a norm's `forward`."""
        return unpickled(vars(self)["module"], {}, ())


def _migrate(model: Any) -> None:
    changes, fused = vars(model).pop("_moe_ops_changes", None), vars(model).pop("_fused_loss", None)
    is_fused = fused is not None and model.loss_function is fused
    for module in model.modules():
        for name, old in [(name, old) for name, old in vars(module).items() if isinstance(old, _Old)]:
            del vars(module)[name]
            own = getattr(getattr(old, "func", None), "own", None)
            own = fused.inner_forward if fused and (module, name) == (model, "forward") else own
            vars(module).update({} if own is None else {name: own})
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "func", hook), _Old)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
    for each, implementation in changes.implementations if changes else ():
        each.set_experts_implementation(implementation)
    if model.config._experts_implementation == "moe_ops" and "moe_ops" not in FP8_OF:
        register()
    if is_fused and not (changes and changes.fused_loss):
        fuse_loss(model, in_eval=fused.in_eval, low_memory=fused.low_memory, skip_ignored=fused.skip_ignored)
    if changes:
        optimize(model, loss=is_fused)


def _old_name(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Old if name.lstrip("_")[0].isupper() else _Old()


def open_stored_models() -> None:
    for name in ("_blocks", "_calls", "_head", "_masks", "_norms", "_plan", "_probe", "_routers", "_swap"):
        module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = _old_name
    for name, held in {"_loss": ("_Forward", "_FusedLoss", "_notice_bypass"), "_optimize": ("_Changes",)}.items():
        vars(sys.modules[f"{__package__}.{name}"]).update({each: _old_name(each) for each in held})
