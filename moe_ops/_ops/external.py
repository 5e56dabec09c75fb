"""`_launch`, through which compiled code makes a launch that no template can hold. Only lowerings call it."""

from torch import Tensor

from .library import inner


def _launch(first: Tensor, reads: list[Tensor], writes: list[Tensor], sizes: list[int], description: str) -> None:
    from .._runtime import external

    external.launch(description, [first, *reads, *writes], sizes)


inner(
    "_launch(Tensor first, Tensor[] reads, Tensor(a!)[] writes, SymInt[] sizes, str description) -> ()",
    everywhere=_launch,
)(lambda: None)
