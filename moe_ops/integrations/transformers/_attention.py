"""transformers' `sdpa` attention, on those of PyTorch's kernels that need no plan for each length.

PyTorch prefers cuDNN's kernels on recent cards. They are the fastest, but cuDNN plans for a sixth of a second at each
new length, and ragged batches and generation bring a new one in nearly every call. PyTorch's switches hold for the
whole process, so the attention of a marked module calls the other kernels by name.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from ..._ops.common.fast_path import are_unwatched
from ..._runtime import passes
from .._declining import Declined
from .._patching import LibraryPatch, Undo
from ._compat import attention_implementation, is_torchs_attention, registered_attention

# The attribute that marks a module. It holds the number of such modules in the model, which share each plan.
MARK = "_moe_ops_attention_layers"
# The keyword by which a packed batch's `Sequences` reach the attention.
SEQUENCES = "moe_ops_sequences"
# What collators that pack sequences add for other kinds of attention. Under `sdpa` the positions part the sequences.
PACKING_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# The starts of the keywords that pass through a model, and that transformers' function does not read.
_UNREAD = (
    "position_ids", "use_cache", "sliding_window", "output_hidden_states", "output_router_logits", "return_dict",
    "num_items_in_batch", "shift_labels", "ignore_index", "moe_ops_", *PACKING_KEYWORDS,
)  # fmt: skip
# Lengths that are a multiple of this are few, and are those of most batches of one length, so their plans are reused.
_ROUND = 512
# From so many multiplications in a model's scores, without a mask and with one, cuDNN's kernels repay a plan.
_REPAID, _REPAID_WITH_MASK = 1e13, 1.5e12
# What PyTorch adds to a masked score on its way to cuDNN.
_CUDNN_HIDDEN = -65504.0


class Sequences(NamedTuple):
    """The sequences that lie end to end in a batch of one row."""

    # Where each begins, and then where the last ends, in int32. Some may be empty.
    bounds: Tensor
    # No sequence is longer.
    longest: int
    # `[tokens, 1, 1]`, true for the tokens that attend to nothing, if there are any.
    masked: Tensor | None


def _cast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As autocast does for `scaled_dot_product_attention`."""
    if not torch.is_autocast_enabled("cuda"):
        return tensors
    dtype = torch.get_autocast_dtype("cuda")
    return tuple([each if each.dtype in (dtype, torch.float64) else each.to(dtype) for each in tensors])


def may_flash(device: torch.device) -> bool:
    """Whether the device has flash attention for tensors of 16 bits."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _can_flash(query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool) -> bool:
    parameters = cuda.SDPAParams(query, key, value, None, dropout, is_causal, True)
    return query.shape[3] % 8 == 0 and cuda.can_use_flash_attention(parameters)


def _packed(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, dropout: float, scale: float | None
) -> Tensor:
    """Causal attention within each sequence, from `[1, heads, tokens, width]` to `[1, tokens, heads, width]`."""
    bounds, longest, masked = sequences
    width = value.shape[3]
    if query.is_cuda:
        query, key, value = _cast(query, key, value)
    if width < query.shape[3]:  # the fused kernels take one width
        value = F.pad(value, (0, query.shape[3] - width))
    is_fused = query.is_cuda and _can_flash(query, key, value, dropout, True)
    query, key, value = [each.transpose(1, 2).squeeze(0) for each in (query, key, value)]
    if is_fused:
        sizes = bounds, bounds, longest, longest
        out = torch.ops.aten._flash_attention_forward(query, key, value, *sizes, dropout, True, False, scale=scale)[0]
    else:
        # Each sequence gets a row. What follows it there is in its future, and so has no effect.
        tokens, groups = torch.arange(len(query), device=query.device), query.shape[1] // key.shape[1]
        rows = (bounds[:-1, None] + tokens[:longest]).clamp(max=len(query) - 1)
        query, key, value = [each[rows].transpose(1, 2) for each in (query, key, value)]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        out = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, scale=scale)
        owners = torch.searchsorted(bounds[1:].long(), tokens, right=True)
        out = out[owners, :, tokens - bounds[owners]]
    out = out if out.shape[2] == width else out[..., :width]
    return (out if masked is None else out.masked_fill(masked, 0)).unsqueeze(0)


@functools.cache
def _masked_rows_attend(device: torch.device) -> bool:
    tokens = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16, device=device)
    return bool(F.scaled_dot_product_attention(tokens, tokens, tokens, tokens == 0).any())


def masked_rows_attend(device: torch.device) -> bool:
    """Whether stock, in 16 bits, lets a query whose keys are all masked attend to all of them, as cuDNN's path does.

    Left padding has such queries. The other kernels give them zeros.
    """
    return device.type == "cuda" and cuda.cudnn_sdp_enabled() and _masked_rows_attend(device)


def _bias(mask: Tensor, query: Tensor, hidden: float) -> Tensor:
    """The mask as a term of the scores, with its rows aligned as the kernel needs them."""
    length = mask.shape[3]
    if mask.dtype == query.dtype and length % 16 == 0 and mask.is_contiguous():
        return mask
    bias = query.new_full((*mask.shape[:3], length + -length % 16), hidden)[..., :length]
    return bias.masked_fill_(mask, 0) if mask.dtype == torch.bool else bias.copy_(mask)


def _unplanned(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None, is_causal: bool
) -> Tensor | None:
    """From `[batch, heads, length, width]` to the same, or `None` if neither kernel takes the call."""
    query, key, value = _cast(query, key, value)
    (batch, heads, length, _), (_, shared, keys, _) = query.shape, key.shape
    is_causal = is_causal and mask is None and length > 1
    if is_causal and keys != length:
        if keys < length:
            return None
        key, value, keys = key[:, :, :length], value[:, :, :length], length  # the rest of a static cache is empty
    if mask is None and _can_flash(query, key, value, dropout, is_causal):
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)[0]
    if length == 1 and (mask is None or mask.shape[1] == 1):  # heads that share their keys become rows of one head
        query = query.reshape(batch, shared, heads // shared, -1)
    elif heads != shared:
        key, value = [each[:, :, None].expand(-1, -1, heads // shared, -1, -1).flatten(1, 2) for each in (key, value)]
    bias = None
    if mask is not None:
        is_cudnns = length > 1 and cuda.can_use_cudnn_attention(
            cuda.SDPAParams(query, key, value, mask, dropout, False, False)
        )
        hidden = _CUDNN_HIDDEN if is_cudnns and masked_rows_attend(query.device) else -torch.inf
        bias = _bias(mask, query, hidden).expand(*query.shape[:3], keys)
    if not cuda.can_use_efficient_attention(cuda.SDPAParams(query, key, value, bias, dropout, is_causal, False)):
        return None
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, trains, dropout, is_causal, scale=scale)[0].reshape(
        batch, heads, length, -1
    )


def _is_worth_a_plan(layers: int, query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    """It follows from the shapes alone, since checkpointing must find the same kernel when it repeats a call."""
    length = query.shape[2]
    is_large = layers * query.numel() * key.shape[2] >= (_REPAID if mask is None else _REPAID_WITH_MASK)
    return is_large or (length == key.shape[2] and length % _ROUND == 0)


def _is_usual(query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: dict[str, Any]) -> bool:
    if not (query.is_cuda and cuda.cudnn_sdp_enabled() and is_torchs_attention() and are_unwatched(query, key, value)):
        return False
    if mask is not None and not (type(mask) is Tensor and mask.ndim == 4 and not mask.requires_grad):
        return False
    if not (query.ndim == key.ndim == 4 and len(query) == len(key) and query.shape[1] % key.shape[1] == 0):
        return False
    return all([each is None or each is False or name.startswith(_UNREAD) for name, each in keywords.items()])


@functools.wraps(sdpa_attention_forward)
def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    if SEQUENCES in kwargs:
        return _packed(query, key, value, kwargs[SEQUENCES], kwargs.get("dropout", 0.0), kwargs.get("scaling")), None
    if not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and passes.current() == passes.FIRST:
        with torch.enable_grad():  # so that both passes find the same kernel, and share cuDNN's plan
            out, weights = _attend(module, query.detach().requires_grad_(), key, value, *args, **kwargs)
        return out.detach(), weights
    if not torch.compiler.is_compiling() and MARK in module.__dict__ and len(args) <= 1:
        others = dict(kwargs)
        mask = args[0] if args else others.pop("attention_mask", None)
        dropout, scale, is_causal = (
            others.pop("dropout", 0.0),
            others.pop("scaling", None),
            others.pop("is_causal", None),
        )
        if _is_usual(query, key, value, mask, others) and not _is_worth_a_plan(vars(module)[MARK], query, key, mask):
            out = _unplanned(
                query, key, value, mask, dropout, scale, module.is_causal if is_causal is None else is_causal
            )
            if out is not None:
                return out.transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, *args, **kwargs)


def check_function(model: Any) -> None:
    """Raises `Declined` unless the model's attention goes to transformers' own function for `sdpa`, or to ours."""
    if (name := attention_implementation(model)) != "sdpa":
        raise Declined(f"its attention is {name!r}, and not 'sdpa'")
    if ALL_ATTENTION_FUNCTIONS["sdpa"] not in (sdpa_attention_forward, _attend) or not is_torchs_attention():
        raise Declined("the function for 'sdpa' attention has been replaced")


def takes_sequences() -> bool:
    return ALL_ATTENTION_FUNCTIONS["sdpa"] is _attend


def _replace(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    if registered_attention("sdpa") is old:
        AttentionInterface.register("sdpa", new)


def _register() -> list[Undo]:
    _replace(sdpa_attention_forward, _attend)
    return [functools.partial(_replace, _attend, sdpa_attention_forward)]


REGISTRATION = LibraryPatch(_register)
