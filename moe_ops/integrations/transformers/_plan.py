"""Whether and how a model's loss can be fused, as the model is now."""

from typing import Any

from torch import nn

from ._calls import NotUnderstood, layers_of, without_fsdp
from ._head import check_part, convert, parts_of, receivers
from ._hooks import check_hooks, hook_tables
from ._probe import LogitRule, Path, Probe, setting


def _takers(module: Any) -> list[Any]:
    """The modules in a head whose output is logits or a factor of them, with FSDP's wrappers."""
    others = {"lora_A", "lora_dropout", "parametrizations"}
    return [each for name, each in module.named_modules() if others.isdisjoint(name.split("."))]


class Plan:
    """`update` brings it into line with the model. The probe runs again only if something that it read has changed."""

    def __init__(self) -> None:
        self.head: Any = None
        self.path: Path = ()
        self.parts: list[Any] = []
        self.receivers: list[Any] = []
        # The tables themselves, as `torch.compile` does not guard those that it reaches through their module.
        self.hook_counts: list[tuple[Any, int]] = []
        self.settings: list[tuple[Path, Any]] = []
        self.probed: tuple[Any, ...] = ()
        self.rule: LogitRule | None = None
        self.refusal = ""
        # Whether code from outside transformers runs between the head and the loss.
        self.is_custom = False

    def update(self, model: Any) -> None:
        """Raises `NotUnderstood`, having changed nothing in the model, if its loss cannot be fused."""
        self.receivers, self.head = [], model.get_output_embeddings()
        if self.head is None or model.config.is_encoder_decoder:
            raise NotUnderstood("it is not a causal language model with an output head")
        if setting(model, self.path) is not self.head:
            self.path = next(tuple(name.split(".")) for name, each in model.named_modules() if each is self.head)
        around_head = [setting(model, self.path[:end]) for end in range(1, len(self.path))]
        takers = [*around_head, *_takers(self.head)]
        self.hook_counts = [(table, len(table)) for module in takers for table in hook_tables(module)]
        parts = parts_of(self.head)
        for part in parts:
            check_part(part)
        for module in takers:
            check_hooks(module)
        for module in map(without_fsdp, around_head):
            if type(module).forward not in layers_of(module.forward):
                raise NotUnderstood(f"the forward of its {type(module).__name__} has been replaced")
        self._probe(model, next(part for part in parts if isinstance(part, nn.Linear)))
        for part in parts:
            convert(part)
        self.parts, self.receivers = parts, receivers(self.head)

    def _probe(self, model: Any, linear: nn.Linear) -> None:
        probed = (self.path, linear.out_features, type(model).forward)
        if probed != self.probed or not self._has_same_settings(model):
            probe = Probe(model, self.path, linear)
            try:
                self.rule = probe.logit_rule()
            except NotUnderstood as reason:
                self.rule, self.refusal = None, str(reason)
            self.probed, self.settings = probed, list(probe.settings.items())
            self.is_custom = probe.reads.is_custom
        if self.rule is None:
            raise NotUnderstood(self.refusal)

    def _has_same_settings(self, model: Any) -> bool:
        return all(setting(model, path) == value for path, value in self.settings)

    def is_current(self, model: Any) -> bool:
        """Reads what `update` depends on, in code that `torch.compile` can trace and so guard."""
        same_hooks = all(len(table) == count for table, count in self.hook_counts)
        return self._has_same_settings(model) and same_hooks and model.get_output_embeddings() is self.head
