"""Keeps Inductor's and AOTAutograd's caches from serving code that is wrong for a call.

Their keys hold a graph, but nothing of what our ops decide while it is traced: that depends on this library's source,
on autocast, and on comparisons of the floats that the graph holds as variables.
"""

import functools
import hashlib
import uuid
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import FxGraphHashDetails
from torch.fx import GraphModule

import moe_ops
from moe_ops._runtime import devices, invariance
from moe_ops._runtime.guard import guarded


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
    return repr((_source_digest(), autocast, kernels, invariance.is_on()))


def _holds_our_ops(details: FxGraphHashDetails) -> bool:
    # The code also names an op that is the argument of a wrapper, as one that mutates is.
    modules = () if details.gm is None else details.gm.modules()
    return any("torch.ops.moe" in module.code for module in modules if isinstance(module, GraphModule))


def _float_guards(details: FxGraphHashDetails) -> str:
    """What is known of the graph's float variables. The caches check the guards on sizes, and drop these.

    Dynamo has run each op on fake tensors by now, so every comparison that an op makes has left its guard.
    """
    values = [] if details.gm is None else [node.meta.get("example_value") for node in details.gm.graph.nodes]
    floats = [value.node for value in values if isinstance(value, torch.SymFloat)]
    symbols = {symbol for each in floats for symbol in each.expr.free_symbols}
    guards = [guard.expr for guard in floats[0].shape_env.guards] if floats else []
    return repr(([each.expr for each in floats], [each for each in guards if each.free_symbols & symbols]))


@guarded("its cache keys", lambda details: uuid.uuid4().hex)
def _key_of(details: FxGraphHashDetails) -> Any:
    """`None` for a graph that holds none of our ops. If that cannot be told, no key is used twice."""
    return (_salt(), _float_guards(details)) if _holds_our_ops(details) else None


def install() -> None:
    """Both caches hash every attribute of these details. Inductor's own hooks would change the keys of all graphs."""
    gather = FxGraphHashDetails.__init__

    @functools.wraps(gather)
    def gather_with_salt(details: Any, *arguments: Any, **keywords: Any) -> None:
        gather(details, *arguments, **keywords)
        if (key := _key_of(details)) is not None:
            details.moe_ops = key

    FxGraphHashDetails.__init__ = gather_with_salt  # type: ignore[method-assign, assignment]
