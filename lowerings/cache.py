"""Keeps Inductor's and AOTAutograd's caches from serving code that another version of this library generated."""

import functools
import hashlib
from pathlib import Path

import torch
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass

import moe_ops
from moe_ops._runtime import devices


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for package in (Path(moe_ops.__file__).parent, Path(__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


class _Salt(CustomGraphModulePass):
    """A pass for no device. Both caches put the `uuid` of every backend's pass in their keys."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        pass

    def uuid(self) -> str:
        # Public ops read the autocast dtype, which AOTAutograd's key leaves out on torch 2.11.
        autocast = [str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
        return repr((_source_digest(), autocast, devices.interpreting()))


def install() -> None:
    custom_backend_passes["moe"] = _Salt()
