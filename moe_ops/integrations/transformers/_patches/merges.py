"""Refuses to merge an adapter into quantised experts, before PEFT has merged or unloaded any other layer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..._patching import Undo, patch_attributes

_REFUSAL = (
    "moe_ops cannot merge an adapter into quantised experts, and has changed nothing. "
    "Use save_merged(model, folder), or for a model from load_packed call model.dequantize() first."
)


def refuse_merges(wrapper_type: Any, adapts_packed: Callable[[Any], bool]) -> list[Undo]:
    from peft.tuners.mixed import MixedModel
    from peft.tuners.tuners_utils import BaseTuner

    def refusing(owner: Any, name: str) -> Undo:
        merge = getattr(owner, name)
        signature = inspect.signature(merge)

        @functools.wraps(merge)
        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(self, *args, **kwargs).arguments
            wrappers = (each for each in self.modules() if isinstance(each, wrapper_type) and adapts_packed(each))
            for wrapper in wrappers if given.get("merge", True) else ():
                names = wrapper.active_adapters if given.get("adapter_names") is None else given["adapter_names"]
                if any(each in wrapper.lora_A for each in names):
                    raise NotImplementedError(_REFUSAL)
            return merge(self, *args, **kwargs)

        return patch_attributes(owner, **{name: checked})

    methods = [(wrapper_type, "merge"), (BaseTuner, "merge_adapter")]
    methods += [(each, "_unload_and_optionally_merge") for each in (BaseTuner, MixedModel)]
    return [refusing(owner, name) for owner, name in methods if name in vars(owner)]
