"""Finds a checkpoint's files, and describes their tensors without reading them.

A tensor is read straight into its place in the model. Mapping the files would leave each page in the process twice.
"""

import contextlib
import ctypes
import functools
import json
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

WHO = "moe_ops.integrations.transformers.load_packed"
# The options of `from_pretrained` that say where its files are.
FINDING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Where older checkpoints keep their quantiser's settings, and the method that each file implies.
SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

_DTYPES = {"BOOL": torch.bool, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_DTYPES |= {"F8_E8M0": torch.float8_e8m0fnu, "F4": torch.float4_e2m1fn_x2, "C64": torch.complex64}
_DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _as(out: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return out.view(-1).view(dtype).view(shape)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On the host, and on Linux in huge pages: faulting small ones in takes longer than filling them."""
    out = torch.empty(shape, dtype=dtype, device="cpu")
    if sys.platform == "linux" and out.nbytes >= 2**22:
        skipped = -out.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(out.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return out


class Stored:
    """A tensor that has yet to be read or computed. `fill` writes it into any contiguous tensor of as many bytes."""

    __slots__ = ("dtype", "fill", "shape")

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, fill: Callable[[Tensor], object]) -> None:
        self.shape, self.dtype, self.fill = tuple(shape), dtype, fill

    @staticmethod
    def written_by(write: Callable[[Tensor], object], shape: Sequence[int], dtype: torch.dtype) -> "Stored":
        """`write` gets a tensor of this very shape and dtype."""
        return Stored(shape, dtype, lambda out: write(_as(out, shape, dtype)))

    def read(self) -> Tensor:
        out = empty(self.shape, self.dtype)
        self.into(out)
        return out

    def __getitem__(self, index: Any) -> Tensor:
        """transformers' loader reads a tensor as `value[...]`."""
        return self.read()[index]

    def into(self, out: Tensor) -> None:
        """As `out.copy_(self.read())`."""
        if not out.numel():
            return
        if out.dtype == self.dtype and out.numel() == math.prod(self.shape) and out.is_contiguous():
            self.fill(out)
        else:
            out.copy_(self.read())

    def viewed(self, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> "Stored":
        """The same bytes."""
        return Stored(self.shape if shape is None else shape, dtype or self.dtype, self.fill)

    def mapped(
        self, function: Callable[[Tensor], Tensor], shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> "Stored":
        """`function`'s result, broadcast to `shape` and cast to `dtype`."""
        shape = self.shape if shape is None else shape
        return Stored.written_by(lambda out: out.copy_(function(self.read())), shape, dtype or self.dtype)

    def to(self, dtype: torch.dtype) -> "Stored":
        return self if dtype == self.dtype else self.mapped(lambda each: each, dtype=dtype)

    @property
    def mT(self) -> "Stored":
        return self.mapped(lambda each: each.mT, (*self.shape[:-2], self.shape[-1], self.shape[-2]))


def _read(file: BinaryIO, start: int, out: Tensor) -> None:
    rest = out.view(-1).view(torch.uint8).numpy().data
    while rest:
        count = os.preadv(file.fileno(), [rest], start)
        if not count:
            raise OSError(f"{WHO}: {file.name} was cut short while it was being read")
        start, rest = start + count, rest[count:]


def _tensors_of(file: BinaryIO) -> dict[str, Stored]:
    try:
        with safe_open(file.name, "pt"):  # checks that the header and the file's length agree
            length = int.from_bytes(file.read(8), "little")
    except SafetensorError as error:
        raise ValueError(f"{WHO}: {file.name} is truncated or damaged: {error}") from error
    header, tensors = json.loads(file.read(length)), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        dtype, shape = _DTYPES.get(entry["dtype"]), entry["shape"]
        if dtype is None:
            raise NotImplementedError(f"{WHO}: {name} has the dtype {entry['dtype']}, which is not supported")
        if dtype == torch.float4_e2m1fn_x2:  # the header counts values, and torch counts pairs
            shape[-1] //= 2
        tensors[name] = Stored(shape, dtype, functools.partial(_read, file, 8 + length + entry["data_offsets"][0]))
    return tensors


def _pickled_tensors(path: str) -> dict[str, Stored]:
    state = torch.load(path, "cpu", mmap=True, weights_only=True)
    copy = lambda source, out: out.copy_(source)  # noqa: E731
    return {name: Stored.written_by(functools.partial(copy, t), t.shape, t.dtype) for name, t in state.items()}


class Source(NamedTuple):
    """A folder, or a repository on the Hub."""

    name: str
    finding: dict[str, Any]

    def file(self, name: str, *, required: bool = False) -> Any:
        return cached_file(self.name, name, _raise_exceptions_for_missing_entries=required, **self.finding)

    def as_found(self) -> "Source":
        """The same files from any working directory, without asking the Hub again, and so without a token to keep."""
        finding = {name: self.finding[name] for name in ("cache_dir", "revision", "subfolder") if name in self.finding}
        name = os.path.abspath(self.name) if os.path.isdir(self.name) else self.name
        return Source(name, finding | {"local_files_only": True})

    def json(self, name: str) -> Any:
        path = self.file(name)
        return path and json.loads(Path(path).read_text(encoding="utf-8"))

    @contextlib.contextmanager
    def tensors(self, weights_name: str | None = None) -> Iterator[dict[str, Stored]]:
        """They can be read until the block ends. `weights_name` is that of the one file, or of the index."""
        usual = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
        first = weights_name or next((name for name in usual if self.file(name)), SAFE_WEIGHTS_NAME)
        self.file(first, required=True)
        index = self.json(first)["weight_map"] if first.endswith(".json") else {}
        with contextlib.ExitStack() as files:
            tensors: dict[str, Stored] = {}
            for name in sorted(set(index.values())) or [first]:
                path = self.file(name, required=True)
                is_pickle = not name.endswith(".safetensors")
                found = _pickled_tensors(path) if is_pickle else _tensors_of(files.enter_context(open(path, "rb")))
                tensors |= {key: each for key, each in found.items() if index.get(key, name) == name}
            yield tensors
