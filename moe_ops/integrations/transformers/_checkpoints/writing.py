"""Takes tensors out of a model one at a time, wherever they are, and writes them as safetensors shards."""

import collections
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ...._ops.common.dtensor import is_dtensor
from .._packed import packed_weight
from .._weights import quantized_weights
from .atomic import replacing

# A shard is written as soon as it has so much, since it waits in host memory until then. After each 64 shards it may
# have that much more, so that the largest models do not take thousands of files.
SHARD_BYTES = 2**28
Groups = Iterator[dict[str, Tensor]]


def whole(module: Any, name: str) -> Tensor:
    """A parameter or a buffer, also if FSDP has sharded it or accelerate has offloaded it."""
    tensor = getattr(module, name)
    if tensor.is_meta:
        offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        if offloaded is None:
            raise ValueError(f"moe_ops cannot save {type(module).__name__}.{name}, which is on the meta device")
        return offloaded[name]
    return tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()


def whole_weight(module: Any, name: str) -> Any:
    """One of the experts' weights as a `QuantizedWeight`, or `None` if it is dense."""
    if name in vars(module).get("packed_weights", ()):
        return packed_weight(module, name, whole)
    return None if is_dtensor(module._parameters.get(name)) else quantized_weights(module).get(name)


def without_overlaps(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses views that overlap, and those that skip elements."""
    ready, end = {name: each.contiguous() for name, each in tensors.items()}, 0
    for name, each in sorted(ready.items(), key=lambda item: item[1].data_ptr()):
        if each.data_ptr() < end or not each.numel():
            ready[name] = each.clone()
        end = max(end, each.data_ptr() + each.nbytes * (not each.is_meta))
    return ready


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(without_overlaps({name: each.detach().cpu() for name, each in tensors.items()}), path, {"format": "pt"})


def _write_shards(folder: Path, groups: Groups) -> None:
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        save_tensors(waiting, folder / str(len(shards)))
        shards.append(list(waiting))
        waiting.clear()

    for group in groups:
        total += sum(each.nbytes for each in group.values())
        waiting.update({name: each.cpu() for name, each in group.items()})
        group.clear()
        if total - written >= SHARD_BYTES * (1 + len(shards) // 64):
            flush()
            written = total
    if waiting or not shards:
        flush()
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for number, name in enumerate(names if len(names) > 1 else [SAFE_WEIGHTS_NAME]):
        os.rename(folder / str(number), folder / name)
    if len(names) > 1:
        files = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_once(model: nn.Module, folder: Any, write: Callable[[Path], None], groups: Iterable[Any] = ()) -> None:
    """If the model is sharded, the first rank writes. The others take part in gathering the `groups`, and wait."""
    if not any(map(is_dtensor, model.parameters())):
        with replacing(folder) as staging:
            return write(staging)
    failure: list[str | None] = [None]
    try:
        if dist.get_rank() == 0:
            with replacing(folder) as staging:
                write(staging)
    except Exception as error:
        failure = [repr(error)]
        raise
    finally:
        collections.deque(groups, maxlen=0)
        dist.broadcast_object_list(failure)
    if failure[0] is not None:
        raise RuntimeError(f"moe_ops: the first rank could not save to {os.fspath(folder)}: {failure[0]}")


def write_model(model: Any, folder: Any, config: Any, groups: Groups, files: dict[str, Any] | None = None) -> None:
    """`files` are further JSON files, by their names."""

    def write(staging: Path) -> None:
        if model.is_remote_code():
            custom_object_save(model, staging, config=config)
        config.save_pretrained(staging)
        if model.can_generate():
            model.generation_config.save_pretrained(staging)
        for name, content in (files or {}).items():
            (staging / name).write_text(json.dumps(content, indent=2) + "\n")
        with torch.no_grad():
            _write_shards(staging, groups)

    write_once(model, folder, write, groups)


def check_no_adapter(who: str, folder: Any) -> None:
    if (Path(folder) / ADAPTER_CONFIG_NAME).exists():
        raise ValueError(
            f"{who}: {os.fspath(folder)} holds an adapter, which loading would add to the merged weights again"
        )
