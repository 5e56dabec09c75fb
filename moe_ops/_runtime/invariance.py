"""The switch that makes a token's result independent of its batch where that has a price."""

import contextlib
import threading
from collections.abc import Iterator

_is_on = False
_LOCK = threading.Lock()
_holds: list["batch_invariant"] = []


def is_on() -> bool:
    """Programs read this, so the keys of plans and of compiled graphs hold it. Where Dynamo traces it, it guards."""
    return _is_on is True


class batch_invariant:
    """Gives a token the same bits in any batch also where that costs time, as it does with quantised weights.

    The call sets the switch for the whole process. As a context manager it then puts the earlier setting back.
    """

    def __init__(self, enabled: bool = True) -> None:
        global _is_on
        if not isinstance(enabled, bool):
            raise TypeError(f"moe_ops.batch_invariant: enabled must be True or False, got {type(enabled).__name__}")
        self._earlier, _is_on = _is_on, enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        global _is_on
        _is_on = self._earlier


@contextlib.contextmanager
def held() -> Iterator[None]:
    """On until the last such block ends. Those of several threads may end in any order."""
    with _LOCK:
        _holds.append(batch_invariant())
    try:
        yield
    finally:
        with _LOCK:
            _holds.pop().__exit__()
