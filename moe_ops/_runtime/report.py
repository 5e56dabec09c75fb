"""Says what passes, lowerings and plans do: to the `moe_ops` logger, and to `explain` while it listens."""

import contextlib
import logging
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

_log = logging.getLogger("moe_ops")


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Printing it gives a short report."""

    rewrites: list[str] = field(default_factory=list)
    # Patterns that were found and left alone, each with the reason.
    declined: list[str] = field(default_factory=list)
    # Launches in order: our kernels as `moe_ops.<kernel>`, Inductor's by its names, whole ops as `torch.ops.<op>`.
    forward: list[str] = field(default_factory=list)
    backward: list[str] = field(default_factory=list)
    # Each kernel that was chosen, with its tiles and the reason.
    choices: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        sections = {
            "Rewritten": self.rewrites or ["nothing"],
            "Left alone": self.declined,
            "Forward runs": textwrap.wrap(", ".join(self.forward), 100) or ["no kernel"],
            "Backward runs": textwrap.wrap(", ".join(self.backward), 100),
            "Kernels chosen": self.choices,
        }
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines)


listeners: list[Explanation] = []


def rewrote(what: str) -> None:
    _log.info("rewrote %s", what)
    for listener in listeners:
        listener.rewrites.append(what)


def declined(what: str, reason: str) -> None:
    _log.info("left alone %s: %s", what, reason)
    for listener in listeners:
        listener.declined.append(f"{what}: {reason}")


def chose(text: str) -> None:
    """`text` names a kernel, its tiles and the reason for them. Every layer repeats it, so `explain` lists it once."""
    _log.debug("chose %s", text)
    for listener in listeners:
        if text not in listener.choices:
            listener.choices.append(text)


@contextlib.contextmanager
def listening() -> Iterator[Explanation]:
    listeners.append(Explanation())
    try:
        yield listeners[-1]
    finally:
        listeners.pop()
