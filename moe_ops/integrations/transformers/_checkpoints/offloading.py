"""`load_packed(offload=...)`: which layers stay on the host, whether all of it fits, and reading them into place."""

import collections
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from .._offload import host
from .._offload.modules import stream
from .._packed import Storage, part_names
from .files import WHO, Stored
from .places import Places
from .stacks import upright_shape

_AUTOMATIC = (None, "auto", "balanced", "balanced_low_0", "sequential")


class Offload(NamedTuple):
    device: torch.device
    # The most bytes of packed experts that stay on the device.
    resident: int


def _device(device_map: Any) -> torch.device:
    if device_map in _AUTOMATIC:
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    given = device_map.values() if isinstance(device_map, dict) else [device_map]
    devices = {torch.device("meta" if each == "disk" else each) for each in given}
    if len(devices) != 1 or (device := devices.pop()).type not in ("cuda", "cpu"):
        raise NotImplementedError(f"{WHO}: offload needs the rest of the model on one GPU, got {device_map=}")
    if device == torch.device("cuda"):
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return device


def offload_of(offload: Any, options: dict[str, Any]) -> Offload | None:
    """Checks the option against the others."""
    if offload is False:
        return None
    from accelerate.utils import convert_file_size_to_int

    wanted = f"{WHO}: offload must be True, False or a size such as '12GiB', got {offload!r}"
    if not isinstance(offload, (bool, str)):
        raise TypeError(wanted)
    try:
        resident = 0 if offload is True else convert_file_size_to_int(offload)
    except (ValueError, OverflowError):
        raise ValueError(wanted) from None
    if options.get("max_memory") is not None:
        raise NotImplementedError(f"{WHO}: offload does not go with max_memory; give it a size, such as '12GiB'")
    return Offload(_device(options.get("device_map")), resident)


def streamed_among(sizes: list[int], resident: int) -> list[int]:
    """The layers that do not stay. Those that do are spread evenly, so that each one's work hides a transfer."""
    for count in range(len(sizes), -1, -1):
        staying = {(2 * each + 1) * len(sizes) // (2 * count) for each in range(count)}
        if sum(sizes[each] for each in staying) <= resident:
            break
    return [each for each in range(len(sizes)) if each not in staying]


def _free_on(device: torch.device) -> int:
    """What PyTorch's allocator can still hand out, within its cap."""
    (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(free + torch.cuda.memory_reserved(device), cap) - used


def _amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size:,} bytes"


def _require(needed: int, available: int, where: str, cure: str) -> None:
    if needed > available:
        raise MemoryError(f"{WHO}: offload needs {_amount(needed)} of {where}, got {_amount(available)}; {cure}")


def choose_layers(
    offload: Offload, places: Places, storages: dict[str, Storage], dtypes: dict[str, torch.dtype], rounds: bool
) -> list[str]:
    """The names of the experts modules to stream. Raises `MemoryError` unless the host and the card have room.

    `dtypes` are those of the dense tensors, with the usual one under `""`. With `rounds`, the experts arrive dense.
    """
    layers = collections.Counter[str]()
    for key, (module, _) in places.experts.items():
        if (storage := storages.get(key)) is not None:
            for suffix, shape in storage.shapes(*upright_shape(module, places.wanted[key])).items():
                layers[key.rpartition(".")[0]] += math.prod(shape) * storage.dtypes[suffix].itemsize
    names = [list(layers)[each] for each in streamed_among(list(layers.values()), offload.resident)]
    streamed = sorted(layers[name] for name in names)

    sizes = {key: each.numel() * dtypes.get(key, dtypes[""]).itemsize for key, each in places.wanted.items()}
    tied = places.skeleton.all_tied_weights_keys
    dense = [size for key, size in sizes.items() if key not in storages and key not in tied]
    rounded = max(sizes[key] for key in storages) if rounds else 0
    # The loader holds one tensor while it reads the next, and on the card a dense stack up to three times.
    on_host = sum(streamed) + 2 * max(*dense, rounded)
    on_card = sum(dense) + layers.total() - sum(streamed) + max(sum(streamed[-2:]), 3 * rounded)
    if offload.device.type == "cuda":
        cure = "give offload a smaller size" if len(names) < len(layers) else "training needs more on top of that"
        _require(on_card, _free_on(offload.device), f"the memory of {offload.device}", cure)
    cure = "a size such as offload='12GiB' keeps that much on the card"
    _require(on_host + on_card * (offload.device.type == "cpu"), host.available_bytes(), "host memory", cure)
    return names


def _side_by_side(threads: int, function: Callable[[Any], None], items: Iterable[Any]) -> None:
    pool = ThreadPoolExecutor(threads)
    try:
        list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def leave_on_host(modules: Iterable[Any], device: torch.device) -> None:
    """Hides the parts of these packed and still empty modules from transformers' loader, which would move them."""

    def allocate(module: Any) -> None:
        for name in part_names(module):
            like = getattr(module, name)
            delattr(module, name)
            setattr(module, name, host.pinned_empty(like.shape, like.dtype, device))

    _side_by_side(8, allocate, modules)


def read_layers(model: Any, names: Iterable[str], parts: dict[str, Stored]) -> None:
    """Fills the host's tensors that the loader has not, straight from the files, and starts streaming."""

    def read(key: str) -> None:
        path, _, name = key.rpartition(".")
        parts[key].into(getattr(model.get_submodule(path), name))

    _side_by_side(4, read, parts)
    stream(map(model.get_submodule, names))
