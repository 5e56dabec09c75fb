"""Finds what a model does to its logits between the head and the loss, by running that stretch on known values.

Families keep their scale and soft cap under different names, some of which multiply in one family and divide in
another. The model's own `forward` is the only reliable account. It runs here on the CPU with stand-ins for its
modules, so the model may be of any size, sharded, or on the meta device. The answer holds for as long as the settings
that `forward` has read keep their values. A `forward` that reads anything else which may change is refused.
"""

import copy
import inspect
import math
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.loss.loss_utils import ForCausalLMLoss

from ..._declining import Declined
from ..._modules import without_fsdp
from ..._probing import run_trial
from .reads import Reads
from .request import target_of

_TOKENS = 2
_LOSS = 1.25
_IGNORED = -7
# Powers of two, so that scaling by them is exact: far below any soft cap, and far above.
_SMALL, _LARGE = 2.0**-30, 2.0**40
_MISSING = "<no such attribute>"

Path = tuple[str, ...]


class Probed(NamedTuple):
    """What the probe has found. It holds for as long as the model has this `key` and these settings."""

    key: tuple[Any, ...] = ()
    settings: tuple[tuple[Path, Any], ...] = ()
    refusal: str | None = None
    # Whether code from outside transformers runs between the head and the loss.
    is_custom: bool = False
    scale: float = 1.0
    softcap: float | None = None
    # How many logits are left once a padded vocabulary is cut off. `None` means all.
    vocabulary: int | None = None
    # Whether `shift_labels` and `ignore_index` get from the model's keyword arguments to its loss function.
    takes_options: bool = False

    def holds_for(self, model: Any) -> bool:
        return all([setting(model, path) == value for path, value in self.settings])


def setting(model: Any, path: Path) -> Any:
    for name in path:
        model = getattr(model, name, _MISSING)
    return model


def _is_setting(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool | int | float | str)


class _Watched:
    """Has the attributes of a module or a config, and notes the settings that are read. Writes stay in it."""

    def __init__(self, real: Any, path: Path, probe: "_Probe") -> None:
        self.__real, self.__path, self.__probe = real, path, probe

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__probe.call(self, self.__real, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        path = (*self.__path, name)
        value: Any = getattr(self.__real, name, _MISSING)
        if _is_setting(value):
            self.__probe.settings[path] = copy.deepcopy(value)
        if value is _MISSING:
            raise AttributeError(name)
        if isinstance(value, nn.Module | PretrainedConfig):
            return vars(self).setdefault(name, _Watched(without_fsdp(value), path, self.__probe))
        is_own_method = isinstance(value, MethodType) and value.__self__ is self.__real
        if is_own_method and not hasattr(nn.Module, name):
            self.__probe.reads.check_method(type(self.__real), name)
            self.__probe.reads.check(name, value.__func__)
            return MethodType(value.__func__, self)
        is_weight = isinstance(value, Tensor) and value.is_floating_point() and value.numel() != 1
        is_fixed = _is_setting(value) or isinstance(value, torch.dtype | torch.device)
        if self.__probe.reads.is_custom and not (is_own_method or is_weight or is_fixed):
            self.__probe.reads.check(".".join(("self", *path)), value)
        if isinstance(value, Tensor) and value.is_floating_point():
            # A tensor's values change unseen, so a rule that depends on one must not pass.
            return torch.full((), math.nan, dtype=value.dtype).expand(value.shape)
        return value


class _BackboneOutput:
    """Hidden states, and nothing else that a backbone may return."""

    def __init__(self, width: int) -> None:
        self.last_hidden_state = torch.zeros(1, _TOKENS, width)

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Probe:
    """`path` leads from the model to its head, and `linear` is the layer in the head."""

    def __init__(self, model: Any, path: Path, linear: nn.Linear) -> None:
        self.model, self.linear = model, linear
        *self.around_head, self.head = (without_fsdp(setting(model, path[: end + 1])) for end in range(len(path)))
        self.settings: dict[Path, Any] = {}
        self.answers: list[Tensor] = []
        self.reads = Reads()

    def call(self, stand_in: _Watched, module: Any, args: Any, kwargs: Any) -> Any:
        if module is self.head:
            return self.answers.pop()
        if module in self.around_head:
            return type(module).forward(stand_in, *args, **kwargs)
        # Only the logits require a gradient.
        if any(isinstance(each, Tensor) and each.requires_grad for each in (*args, *kwargs.values())):
            raise Declined(f"it passes the logits through a {type(module).__name__}")
        if isinstance(module, nn.Embedding):
            return torch.zeros(1, _TOKENS, module.embedding_dim)
        if args and next(module.parameters(), None) is None and not hasattr(module, "config"):
            return args[0]
        return _BackboneOutput(self.linear.in_features)

    def _loss(self, loss_function: Callable[..., Tensor], labels: Tensor) -> Any:
        forward, model = type(self.model).forward, _Watched(self.model, (), self)
        vars(model)["loss_function"] = loss_function
        parameters = inspect.signature(forward).parameters
        options: dict[str, Any] = {"output_router_logits": False} if "output_router_logits" in parameters else {}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            options["ignore_index"] = _IGNORED
        try:
            return forward(model, input_ids=labels, labels=labels, **options)[0]
        except Declined:
            raise
        except Exception as error:
            raise Declined(f"its forward is more than a backbone, a head and a loss ({error!r})") from error

    def _seen_by_loss(self, logits: Tensor) -> tuple[Tensor, bool]:
        """What the loss function gets when the head returns `logits`, and whether it gets the options too."""
        labels, calls = torch.arange(_TOKENS).unsqueeze(0), []

        def loss_function(*args: Any, **kwargs: Any) -> Tensor:
            calls.append(inspect.signature(ForCausalLMLoss).bind_partial(*args, **kwargs).arguments)
            return torch.tensor(_LOSS)

        self.answers = [logits.detach().requires_grad_().clone()]
        loss = self._loss(loss_function, labels)
        if len(calls) != 1:
            raise Declined("it does not take its loss from one call of `loss_function`")
        seen, ignore_index = calls[0]["logits"], calls[0].get("ignore_index", -100)
        takes_options = ignore_index == _IGNORED
        target = target_of(calls[0]["labels"], calls[0].get("shift_labels"), ignore_index)
        if not torch.equal(target, target_of(labels, None, _IGNORED if takes_options else -100)):
            raise Declined("it changes the labels before the loss")
        if not isinstance(seen, Tensor) or not seen.requires_grad:
            raise Declined("its loss does not come from a call of its head")
        if seen.shape[:-1] != logits.shape[:-1] or seen.shape[-1] > logits.shape[-1]:
            raise Declined("it changes the shape of the logits before the loss")
        if loss != _LOSS:
            raise Declined("it adds a term of its own to the loss")
        return seen.detach().double(), takes_options

    def logit_rule(self) -> Probed:
        """The scale, soft cap and cut that reproduce the model's logits. Raises `Declined` if none do."""
        for module in (self.model, *self.around_head):
            self.reads.check_method(type(module), "forward")
        shape = (1, _TOKENS, self.linear.out_features)
        small, large, larger = (
            float(self._seen_by_loss(torch.full(shape, value, dtype=torch.float64))[0].flatten()[0])
            for value in (_SMALL, _LARGE, 2 * _LARGE)
        )
        scale, softcap = small / _SMALL, abs(large) if large == larger and large else None
        ramp = torch.linspace(-200, 200, shape[1] * shape[2], dtype=torch.float64).view(shape)
        expected = ramp * scale if softcap is None else softcap * torch.tanh(ramp * scale / softcap)
        seen, takes_options = self._seen_by_loss(ramp)
        width = seen.shape[-1]
        if not torch.allclose(seen, expected[..., :width], rtol=1e-5, atol=1e-6):
            raise Declined("it does more to the logits than scale and soft-cap them by fixed numbers")
        self._seen_by_loss(ramp[..., :0])  # what the fused head hands it
        cut = width if width < shape[2] else None
        return Probed(scale=scale, softcap=softcap, vocabulary=cut, takes_options=takes_options)


def probe(model: Any, path: Path, linear: nn.Linear, earlier: Probed) -> Probed:
    key = (path, linear.out_features, type(model).forward)
    if key == earlier.key and earlier.holds_for(model):
        return earlier
    trial = _Probe(model, path, linear)
    try:
        found = run_trial(trial.logit_rule)
    except Declined as reason:
        found = Probed(refusal=str(reason))
    return found._replace(key=key, settings=tuple(trial.settings.items()), is_custom=trial.reads.is_custom)
