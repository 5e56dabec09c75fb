"""`_launch`, through which compiled code makes a launch that no template can hold. Only lowerings call it."""

import functools
from collections.abc import Callable

from torch import Tensor

from .library import inner, ops

# What generated code calls. The dispatcher would take longer than the launch, and has nothing to add there.
DIRECT_CALL = "torch.ops.moe._launch.directly"


@functools.cache
def _launcher(description: str, operands: int) -> Callable[..., None]:
    from ..._runtime.external import executor_for

    return executor_for(description, operands)


def _launch(first: Tensor, reads: list[Tensor], writes: list[Tensor], sizes: list[int], description: str) -> None:
    operands = (first, *reads, *writes, *sizes)
    _launcher(description, len(operands))(first.device, operands)


inner(
    "_launch(Tensor first, Tensor[] reads, Tensor(a!)[] writes, SymInt[] sizes, str description) -> ()",
    everywhere=_launch,
)(lambda: None)
ops._launch.directly = _launch  # type: ignore[attr-defined]
