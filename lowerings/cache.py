"""Keeps Inductor's and AOTAutograd's caches from serving code that another version of this library generated."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import FxGraphHashDetails
from torch.fx import GraphModule

import moe_ops
from moe_ops._runtime import devices
from moe_ops._runtime.compat import guarded


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for package in (Path(moe_ops.__file__).parent, Path(__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _salt() -> str:
    # Public ops read the autocast dtype, which AOTAutograd's key leaves out on torch 2.11.
    autocast = [str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    kernels = devices.has_triton() and (devices.interpreting(), devices.why_no_gluon())
    return repr((_source_digest(), autocast, kernels))


@guarded(lambda details: True)
def _holds_our_ops(details: FxGraphHashDetails) -> bool:
    # The code also names an op that is the argument of a wrapper, as one that mutates is.
    modules = () if details.gm is None else details.gm.modules()
    return any("torch.ops.moe" in module.code for module in modules if isinstance(module, GraphModule))


def install() -> None:
    """Both caches hash every attribute of these details. Inductor's own hooks would change the keys of all graphs."""
    gather = FxGraphHashDetails.__init__

    @functools.wraps(gather)
    def gather_with_salt(details: Any, *arguments: Any, **keywords: Any) -> None:
        gather(details, *arguments, **keywords)
        if _holds_our_ops(details):
            details.moe_ops = _salt()

    FxGraphHashDetails.__init__ = gather_with_salt  # type: ignore[method-assign, assignment]
