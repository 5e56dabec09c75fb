"""Whether and how a model's loss can be fused, as the model is now."""

from typing import Any

from torch import nn

from ..._declining import Declined
from ..._modules import Hooks, copies_of, output_hooks, without_fsdp
from ..._patching import wraps_stock
from .head import check_part, parts_of
from .probe import Probed, probe, setting

# Their hooks move weights and tensors about, whatever the tensors hold.
_INDIFFERENT = ("accelerate.", "deepspeed.", "torch.distributed.fsdp.", "torch.utils.module_tracker")


def _check_hooks(module: Any) -> None:
    """They would meet the logits, which a fused call does not have."""
    device_hook = vars(module).get("_hf_hook")
    device_hooks = [] if device_hook is None else getattr(device_hook, "hooks", [device_hook])
    for hook in (*(hook for table in output_hooks(module) for hook in table.values()), *device_hooks):
        function = getattr(hook, "func", hook)
        if not (getattr(function, "__module__", None) or "").startswith(_INDIFFERENT):
            name = getattr(function, "__qualname__", type(function).__qualname__)
            raise Declined(f"the hook {name} on its {type(module).__name__} may read or change the logits")


def _takers(module: Any) -> list[Any]:
    """The modules in a head whose output is logits or a factor of them, with FSDP's wrappers."""
    others = {"lora_A", "lora_dropout", "parametrizations"}
    return [each for name, each in module.named_modules() if others.isdisjoint(name.split("."))]


class Plan:
    """Making one changes nothing in the model. The loss cannot be fused if it has a `refusal`."""

    def __init__(self, model: Any, earlier: Probed) -> None:
        self.head, self.probed = model.get_output_embeddings(), earlier
        self.parts: list[Any] = []
        self.receivers: list[Any] = []
        # The tables themselves, as `torch.compile` does not guard those that it reaches through their module.
        self.hook_counts: list[tuple[Hooks, int]] = []
        try:
            self._check(model)
            self.refusal = self.probed.refusal
        except Declined as reason:
            self.probed, self.refusal = Probed(), str(reason)

    def _check(self, model: Any) -> None:
        if self.head is None or model.config.is_encoder_decoder:
            raise Declined("it is not a causal language model with an output head")
        path = self.probed.key[0] if self.probed.key else ()
        if setting(model, path) is not self.head:
            path = next(tuple(name.split(".")) for name, each in model.named_modules() if each is self.head)
        around_head = [setting(model, path[:end]) for end in range(1, len(path))]
        takers = [*around_head, *_takers(self.head)]
        self.hook_counts = [(table, len(table)) for module in takers for table in output_hooks(module)[:3]]
        self.parts, self.receivers = parts_of(self.head), copies_of(self.head)
        for part in self.parts:
            check_part(part)
        for module in takers:
            _check_hooks(module)
        for module in map(without_fsdp, around_head):
            if not wraps_stock(module, declared=True):
                raise Declined(f"the forward of its {type(module).__name__} has been replaced")
        linear = next(part for part in self.parts if isinstance(part, nn.Linear))
        self.probed = probe(model, path, linear, self.probed)

    def is_current(self, model: Any) -> bool:
        """Reads what the plan depends on, in code that `torch.compile` can trace and so guard."""
        same_hooks = all([len(table) == count for table, count in self.hook_counts])
        return self.probed.holds_for(model) and same_hooks and model.get_output_embeddings() is self.head
