"""Runs a decoder on a batch's real tokens, laid end to end in one row, and puts the results back in their places."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._ops.common.fast_path import are_unwatched
from ..._declining import Declined
from .._attention import SEQUENCES, Sequences, check_function, masked_rows_attend, may_flash, takes_sequences
from .._compat import cache_keyword, targets_of_caller
from .._taps import followed, on_places
from .checks import option, tokens_of


class Layout(NamedTuple):
    """Which of a batch's positions are computed. Its tensors are on the CPU."""

    shape: tuple[int, int]
    # Their places in the flattened batch: those of the sequences, and then those that attend to nothing.
    places: Tensor
    lengths: list[int]

    @property
    def is_plain(self) -> bool:
        """Whether each row is one whole sequence."""
        return self.lengths == [self.shape[1]] * self.shape[0]


def _check_call(decoder: Any, given: dict[str, Any]) -> None:
    check_function(decoder)
    tokens, window = tokens_of(given), getattr(decoder.config, "sliding_window", None)
    if not (takes_sequences() and are_unwatched(tokens)):
        raise Declined("the call is traced, or the function for 'sdpa' attention has been replaced")
    if tokens.ndim != 2 + (given.get("input_ids") is None):
        raise Declined("its input is not a batch of sequences")
    is_checkpointed = decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled()
    if given.get(cache_keyword(decoder)) is not None or (option(decoder, given, "use_cache") and not is_checkpointed):
        raise Declined("the call uses a cache, which `use_cache=False` turns off")
    if window and window < tokens.shape[1]:
        raise Declined("the batch is longer than its sliding window")
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if mask is not None and mask.shape != tokens.shape[:2]:
        raise Declined("its attention mask does not have one value for each token")
    if positions is not None and positions.shape not in (tokens.shape[:2], (1, tokens.shape[1])):
        raise Declined("its position ids do not have one value for each token")


def layout_of(decoder: Any, given: dict[str, Any], *, may_skip: bool = True) -> Layout:
    """It waits for the device once, as stock does to see whether it needs a mask."""
    _check_call(decoder, given)
    rows, length = shape = tokens_of(given).shape[0], tokens_of(given).shape[1]
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    whole = Layout(shape, torch.arange(rows * length, device="cpu"), [length] * rows)
    # A replica of `DataParallel` lists no parameters, and so has no `dtype`.
    is_narrow = torch.is_autocast_enabled("cuda") or decoder.norm.weight.dtype.itemsize == 2
    device = tokens_of(given).device
    if mask is None:
        if positions is None:
            return whole
        # As in transformers, a sequence begins wherever the positions do not go up by one.
        begins = F.pad(positions.cpu().expand(shape).diff() != 1, (1, 0), value=True).flatten()
        lengths = F.pad(whole.places[begins], (0, 1), value=rows * length).diff().tolist()
        if len(lengths) * max(lengths) > 2 * rows * length and not (is_narrow and may_flash(device)):
            raise Declined("without flash attention, each of its sequences would take the memory of the longest")
        return whole._replace(lengths=lengths)
    targets = targets_of_caller(decoder, shape)
    real, *scored = torch.stack([mask.bool(), *([] if targets is None else [targets.to(mask.device)])]).cpu()
    if real.all():
        return whole
    if not may_skip:
        raise Declined("the batch has padding, and that kind is excluded")
    if not scored:
        raise Declined("the batch has padding, and no labels say that its results go unread")
    # The last position of left padding predicts the first token.
    leading = (real.cumsum(1) == 0) & F.pad(real[:, 1:], (0, 1))
    if (scored[0] & ~real & ~leading).any() or not real.any():
        raise Declined("a label counts within the padding, or all of the batch is padding")
    if (scored[0] & leading).any() and is_narrow and masked_rows_attend(device):
        raise Declined("a label counts on left padding, which under cuDNN attends to the padding before it")
    places = torch.cat([whole.places[real.flatten()], whole.places[leading.flatten()]])
    return Layout(shape, places, [count for count in real.sum(1).tolist() if count])


def _sequences(layout: Layout, size: int | None, device: torch.device) -> Sequences:
    """What follows the real tokens is one more sequence, so that the attention writes all of its result."""
    real, count = sum(layout.lengths), size or len(layout.places)
    lengths = layout.lengths + [count - real] * (count > real)
    longest = max(lengths)
    if size is not None:  # one graph serves all batches that round to the same numbers
        lengths += [0] * (max(8, 1 << len(layout.lengths).bit_length()) - len(lengths))
        longest = min(size, max(2048, 1 << (longest - 1).bit_length()))
    bounds = torch.tensor([0, *lengths], device="cpu").cumsum(0, dtype=torch.int32).to(device)
    masked = (torch.arange(count, device=device) >= real).view(-1, 1, 1) if len(layout.places) > real else None
    return Sequences(bounds, longest, masked)


def run_packed(
    forward: Callable[..., Any], decoder: Any, given: dict[str, Any], layout: Layout, size: int | None = None
) -> Any:
    """The decoder's output, with zeros for the positions that are left out. `size` lengthens the row to so many."""
    (rows, length), count = layout.shape, len(layout.places)
    embeddings = given.get("inputs_embeds")
    if embeddings is None:  # on the whole batch, which its hooks may read
        embeddings = decoder.embed_tokens(given["input_ids"])
    device, positions = embeddings.device, given.get("position_ids")
    places = F.pad(layout.places, (0, (size or count) - count)).to(device)
    positions = places % length if positions is None else positions.to(device).expand(rows, length).flatten()[places]
    keywords = {
        "input_ids": None,
        "inputs_embeds": embeddings.flatten(0, 1).index_select(0, places).unsqueeze(0),
        "position_ids": positions.unsqueeze(0),
        # transformers passes a mask of four dimensions on as it is. Only attention that knows the sequences accepts it.
        "attention_mask": embeddings.new_empty(1, 1, 0, 0, dtype=torch.bool),
        SEQUENCES: _sequences(layout, size, device),
    }
    packed_call = functools.partial(forward, **given | keywords | {"use_cache": False, "return_dict": True})
    output = on_places(packed_call, followed(decoder), places, count, rows * length)

    def spread(packed: Tensor) -> Tensor:
        """From `[n, tokens, width]` to `[n, rows * length, width]`."""
        zeros = packed.new_zeros(len(packed), rows * length, packed.shape[2])
        return zeros.index_copy_(1, places[:count], packed if size is None else packed[:, :count])

    output["last_hidden_state"] = spread(output.last_hidden_state).view(rows, length, -1)
    if output.get("hidden_states"):
        states = [each if each is None else spread(each).view(rows, length, -1) for each in output.hidden_states]
        output["hidden_states"] = tuple(states)
    if output.get("router_logits"):
        output["router_logits"] = spread(torch.stack(output.router_logits)).unbind()
    return output.to_tuple() if given.get("return_dict", decoder.config.return_dict) is False else output
