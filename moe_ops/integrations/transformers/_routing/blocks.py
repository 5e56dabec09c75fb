"""The two `with` blocks."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ...._runtime import invariance
from .._compat import model_inside
from . import generation
from .record import RecordedRouting, Recorder
from .replay import Layout, Replayer
from .watch import Watch, watch_of


def _watch(function: str, model: nn.Module, make: Callable[[Layout], Any]) -> tuple[Watch, Any]:
    who, inner = f"moe_ops.integrations.transformers.{function}", model_inside(function, model)
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise ValueError(f"{who}: DataParallel splits each call among replicas; use DistributedDataParallel")
    return watch_of(who, inner, make)


@contextlib.contextmanager
def _opened(watch: Watch, block: Recorder | Replayer) -> Iterator[None]:
    generation.PATCH.apply()
    blocks, everywhere, unwatched = watch.local.blocks, generation.OPEN.blocks, watch.unwatched_calls
    own: list[Any] = blocks.recorders if isinstance(block, Recorder) else blocks.replayers
    own.append(block)
    everywhere.append(entry := (watch, block))
    blocks.update()
    try:
        with invariance.held():
            yield
    finally:
        own.remove(block)
        everywhere.remove(entry)
        blocks.update()
    if not block.runs and watch.unwatched_calls != unwatched:
        warnings.warn("moe_ops records and replays routing in a block's own thread, which made no call", stacklevel=5)


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[RecordedRouting]:
    """Record the experts of each token in this thread's calls of an optimised model, `generate` included.

    The result has `expert_ids` `[batch, positions, L, k]`, the same without padding as `sequences`, and `counts`
    `[L, E]`. After `generate`, the rows are those of the returned sequences, without their last position.
    """
    prefix = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0
    watch, recorder = _watch("record_routing", model, lambda layout: Recorder(prefix))
    with _opened(watch, recorder):
        yield RecordedRouting(recorder, watch.layout.num_experts)


@contextlib.contextmanager
def replay_routing(model: nn.Module, expert_ids: Any) -> Iterator[None]:
    """Send the tokens of this thread's calls to the given experts, with probabilities from the routers as they are.

    `expert_ids` is `[batch, positions, L, k]`, padded as the tokens are, or vLLM's `[positions, L, k]` for each
    sequence, without padding. A row of -1 chooses freely, and so does a last token that has none. Backward may come
    after the block has ended.
    """
    watch, replayer = _watch("replay_routing", model, lambda layout: Replayer(expert_ids, layout))
    with _opened(watch, replayer):
        yield
    replayer.check_all_used()
