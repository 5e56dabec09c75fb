"""`register`: our experts under a name of the user's choice, for the rest of the process."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..._formats import FP8_OPTIONS
from ..._ops.common.checks import Checks
from ._compat import experts_implementation
from ._experts import FP8_OF, NAME, REGISTRATION, add_implementation
from ._patches import experts, experts_adapters

if TYPE_CHECKING:
    from ...parallel import Exchange

_OP = "integrations.transformers.register"


def _add_expert_parallelism(name: str, fp8: str | None, exchange: "str | Exchange | None") -> bool:
    if not torch.distributed.is_available():
        return False
    from ...parallel._experts import exchange_of
    from ._expert_parallel import add_implementation

    return add_implementation(name, fp8, exchange_of(_OP, "all_to_all" if exchange is None else exchange, None))


def register(name: str = NAME, *, fp8: str | None = None, exchange: "str | Exchange | None" = None) -> None:
    """Make `experts_implementation=name` run a model's experts on these ops. Call it before loading the model.

    With `fp8` set to `"tensor"`, `"row"` or `"block"`, that name runs the experts' products in fp8. If PEFT is
    installed, its LoRA adapters on those experts, and on `moe_ops.nn`'s, run fused from then on.

    It also makes `DistributedConfig(ep_implementation=name)` run the experts across ranks, through `exchange`, which is
    that of `moe_ops.parallel.experts`.
    """
    Checks(_OP).option("fp8", fp8, FP8_OPTIONS)
    if not _add_expert_parallelism(name, fp8, exchange) and exchange is not None:
        raise NotImplementedError(
            f"moe_ops.{_OP}: exchange needs torch.distributed, and the EPImplementationInterface of transformers 5.27"
        )
    experts_adapters.warn_if_unknown()
    experts_adapters.PATCH.apply(keep=True)
    if name == NAME:
        REGISTRATION.apply(keep=True)
    add_implementation(name, fp8)


def registrations(model: Any) -> list[Callable[[], None]]:
    """The calls of `register` that the model needs in a new process."""
    used = {experts_implementation(module) for module in model.modules()}
    # `optimize` registers what it switches to by itself, but without `fp8`.
    if experts.SWITCH in vars(model) and FP8_OF.get(NAME) is None:
        used.discard(NAME)
    return [functools.partial(register, name, fp8=fp8) for name, fp8 in FP8_OF.items() if name in used]
