"""`save_merged`: a checkpoint for stock transformers and for servers, with the adapters in its weights."""

import os
from typing import Any

import torch

from .adapted import Adapted
from .precision import wider_tensors
from .requantized import Rounding, save_requantized
from .skeleton import configs_in
from .writing import Groups, check_no_adapter, write_model

_WHO = "moe_ops.integrations.transformers.save_merged"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _dtypes(adapted: Adapted, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Tensors that have more bits than the model's others keep them, as do those that the model wants in fp32."""
    stored = {
        key: getattr(layer.module, name).dtype
        for key in adapted.wanted
        if not adapted.is_stack(key)
        for layer, name in [adapted.owner(key)]
    }
    exact = tuple(adapted.skeleton._get_dtype_plan(dtype))
    kept = {
        key: each for key, each in stored.items() if not each.is_floating_point or any(name in key for name in exact)
    }
    return dict.fromkeys(adapted.wanted, dtype) | kept | wider_tensors(adapted.skeleton, stored, dtype)


def save_merged(
    model: Any, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None, quantized: bool = False
) -> Rounding | None:
    """Save a checkpoint that stock transformers loads, with the active adapters merged in, a layer at a time.

    The weights are dense, in `dtype`: by default the model's if that has 16 bits, and else bf16. With `quantized`, they
    are rounded back into the layout from which `load_packed` read them, and the result says what that has cost.

    The model stays as it is. After a failure or a kill, the folder holds the old checkpoint or the new one, whole.
    """
    if dtype is not None and (quantized or dtype not in _DTYPES):
        raise ValueError(f"{_WHO}: dtype must be bf16, fp16 or fp32, and cannot go with quantized=True, got {dtype}")
    adapted = Adapted(_WHO, model)
    adapted.check_mergeable()
    check_no_adapter(_WHO, folder)
    if quantized:
        return save_requantized(adapted, folder)
    dtype = dtype or (adapted.dtype if adapted.dtype.itemsize == 2 else torch.bfloat16)
    config, dtypes = adapted.skeleton.config, _dtypes(adapted, dtype)
    tied = set(adapted.skeleton.all_tied_weights_keys)
    tied = tied if all(map(adapted.is_tied, tied)) else set()
    for each in configs_in(config):
        each.dtype = dtype
        if not tied and getattr(each, "tie_word_embeddings", False):
            each.tie_word_embeddings = False

    def matrices(key: str) -> Groups:
        names = {(place.expert, place.side): name for name, place in adapted.names[key]}
        for expert, matrix in enumerate(adapted.matrices(key)):
            sides = [side for side in (None, 0, 1) if (expert, side) in names]
            yield {names[expert, side]: adapted.side_of(key, matrix, side).to(dtypes[key]) for side in sides}

    def groups() -> Groups:
        for keys in adapted.groups():
            for key in filter(adapted.is_split, keys):
                yield from matrices(key)
            rest = [key for key in keys if key not in tied and not adapted.is_split(key)]
            yield adapted.as_checkpoint({key: adapted.tensor(key, dtypes[key]) for key in rest})

    write_model(adapted.model, folder, config, groups())
    return None
