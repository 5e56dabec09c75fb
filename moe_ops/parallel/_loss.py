"""The cross-entropy of a linear head whose vocabulary is spread over ranks."""

from torch import Tensor

from .._ops.common.arguments import any_symbolic, refuse_tensors
from .._ops.common.library import needs_grad, ops
from .._ops.parallel.sharded_loss import OP
from ._groups import Group, peers_of


def linear_cross_entropy(
    input: Tensor,
    weight_shard: Tensor,
    target: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: Group = None,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    low_memory: bool = False,
) -> Tensor:
    """`moe_ops.linear_cross_entropy`, when each rank of `group` holds a contiguous slice of the vocabulary.

    Every rank passes the same `input` and `target`, and gets the whole loss and the whole gradient of `input`.
    `weight_shard` and `linear_bias` hold this rank's classes, from `vocab_start` on; `weight` covers all `vocab_size`.
    The ranks exchange three numbers for each token, and no logits. Backward always recomputes the logits, whatever
    `low_memory` is.
    """
    # A constant tensor is read as a number. One that is learned would lose its gradient.
    numbers = dict(label_smoothing=label_smoothing, softcap=softcap, logit_scale=logit_scale, z_loss=z_loss)
    refuse_tensors(
        OP, **{name: each for name, each in numbers.items() if isinstance(each, Tensor) and needs_grad(each)}
    )
    may_vary = any_symbolic(label_smoothing, softcap, logit_scale, z_loss)
    op = ops._varying_sharded_loss if may_vary else ops._sharded_loss
    return op(
        input, weight_shard, target, linear_bias, weight, vocab_start, vocab_size, reduction, ignore_index,
        label_smoothing, softcap, logit_scale, z_loss, *peers_of(OP, group),
    )  # fmt: skip
