"""Tells the open blocks where a call of `generate` begins, and which of its rows it has returned."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from ..._patching import LibraryPatch, patch_attributes
from .calls import Block, Generation
from .record import Generated, Recorder
from .replay import Replayer


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[tuple[Any, Block]] = []  # each with its model's watch


OPEN = _Open()


def _setting(model: Any, named: dict[str, Any], name: str) -> Any:
    if name in named:
        return named[name]
    value = getattr(named.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if value is None else value


def _generated(model: Any, named: dict[str, Any], output: Any) -> Generated:
    sequences = output if isinstance(output, Tensor) else output.sequences
    prompt, embedded = named.get("input_ids") if named.get("inputs") is None else named["inputs"], 0
    if (prompt is None or not prompt.shape[1]) and named.get("inputs_embeds") is not None:
        new, embedded = sequences, named["inputs_embeds"].shape[1]
    else:
        new = sequences[:, 1 if prompt is None else prompt.shape[1] :]
    eos, pad = (_setting(model, named, name) for name in ("eos_token_id", "pad_token_id"))
    has_ended = torch.zeros_like(new, dtype=torch.bool)
    if eos is not None:
        ends = torch.as_tensor(eos, device=new.device).flatten()
        is_end = torch.isin(new, ends)
        has_ended = is_end.cumsum(1) > is_end.long()
        if named.get("stopping_criteria") or _setting(model, named, "stop_strings"):  # these end a row on any token
            has_ended |= (new != (ends[0] if pad is None else pad)).flip(1).cumsum(1).flip(1) == 0
    mask, length = named.get("attention_mask"), embedded + sequences.shape[1]
    is_usable = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] <= length - new.shape[1]
    return Generated(length, mask if is_usable else None, has_ended, getattr(output, "beam_indices", None))


def _followed(stock: Callable[..., Any], model: Any, named: dict[str, Any], blocks: list[Any]) -> Any:
    has_beams = (_setting(model, named, "num_beams") or 1) > 1
    if has_beams and any(isinstance(block, Replayer) for block in blocks):
        raise ValueError("moe_ops cannot replay routing in beam search, whose rows change sequences at each step")
    # Only the full output says which beams a sequence went through.
    wants_tensor = has_beams and not _setting(model, named, "return_dict_in_generate")
    if wants_tensor and named.get("generation_config") is not None and "return_dict_in_generate" not in named:
        named["generation_config"] = copy.deepcopy(named["generation_config"])
        named["generation_config"].return_dict_in_generate = True
    elif wants_tensor:
        named["return_dict_in_generate"] = True
    output = stock(model, **named)
    for block in blocks:
        generation: Any = block.generation
        if isinstance(block, Recorder) and generation.depth == 1 and generation.run is not None:
            block.settle(generation.run, _generated(model, named, output))
    return output.sequences if wants_tensor else output


def _following(stock: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = [(watch, block) for watch, block in OPEN.blocks if watch.decoder in model.modules()]
        if not found:
            return stock(model, *args, **kwargs)
        blocks = [block for _, block in found]
        before = [(block, block.generation, len(block.runs)) for block in blocks]
        for watch, block in found:
            watch.local.blocks.steps = None
            block.generation = Generation(1 if block.generation is None else block.generation.depth + 1)
        try:
            return _followed(stock, model, dict(**dict(zip(names, args, strict=False)), **kwargs), blocks)
        except BaseException:
            for block, _, runs in before:
                del block.runs[runs:]
            raise
        finally:
            for block, generation, _ in before:
                block.generation = generation
            for watch, _ in found:
                watch.local.blocks.steps = None

    return generate


PATCH = LibraryPatch(lambda: [patch_attributes(GenerationMixin, generate=_following(GenerationMixin.generate))])
