"""What the calls in a graph from before autograd do besides computing a value, and which tensors share memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

from .nodes import is_input, is_tensor, name_of, tensors_of, value_of

_AUGMENTED = {f"i{name}" for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]}
_AUGMENTED |= {"iand", "ior", "ixor", "ilshift", "irshift"}
# These write to an argument, though nothing in their names says so.
_WRITERS = {"setitem", "batch_norm", "instance_norm", "embedding", "embedding_bag", "backward", *_AUGMENTED}
# These change a tensor's description, and with it the example that tracing recorded for every earlier use.
_REDESCRIBERS = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_", "set_"}
_REDESCRIBERS |= {"resize_", "resize_as_", "detach_", "requires_grad_"}
ASSERTIONS = {"_assert_tensor_metadata", "_assert_scalar", "_check", "sym_constrain_range_for_size"}


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and name not in ("and_", "or_", "not_")


def is_pure(node: Node) -> bool:
    """Whether a node is known to do nothing but compute its value."""
    if node.op in ("placeholder", "get_attr") or node.target is torch._C._log_api_usage_once:
        return True
    name, target, value = name_of(node), node.target, value_of(node)
    if name in ASSERTIONS:
        return True
    if name is None or name in _WRITERS or _is_in_place(name):
        return False
    if isinstance(target, OpOverload) and target._schema.is_mutable:
        return False
    if isinstance(target, OpOverloadPacket) and "." in name and any(s.is_mutable for s in target._schemas.values()):
        return False
    if value is None or node.kwargs.get("out") is not None or node.kwargs.get("inplace"):
        return False
    # `F.relu(x, True)` and its like return their input.
    return getattr(F, name, None) is not target or all(value is not value_of(each) for each in node.all_input_nodes)


def written_by(node: Node) -> Node | None:
    """The tensor whose elements a call of PyTorch's changes in place, if that is all that it does."""
    name = name_of(node) or ""
    writes = name == "setitem" or name in _AUGMENTED or (_is_in_place(name) and name not in _REDESCRIBERS)
    target = node.args[0] if writes and "." not in name and not name.startswith("_") and node.args else None
    return target if isinstance(target, Node) and is_tensor(target) else None


def switches_autocast(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") in ("_enter_autocast", "_exit_autocast")


def storages(node: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tensors_of(node)}


def aliases(node: Node) -> set[Node]:
    """`node`, and the nodes around it whose values are in the same memory."""
    memory, found, pending = storages(node), {node}, [node]
    while pending:
        current = pending.pop()
        for neighbour in (*current.all_input_nodes, *current.users):
            if neighbour not in found and memory & storages(neighbour):
                found.add(neighbour)
                pending.append(neighbour)
    return found


def is_redescribed(node: Node) -> bool:
    """Whether the shape or the gradient flag in `node`'s example may not be the one that it had at the time."""
    return any(name_of(alias) in _REDESCRIBERS for alias in aliases(node))


def may_be_written(node: Node, after: Node) -> bool:
    """Whether a call later in the graph may write to `node`'s memory."""
    shared = aliases(node)
    later = (user for alias in shared for user in alias.users if user > after and user.op != "output")
    return any(not is_pure(user) and written_by(user) in (None, *shared) for user in later)


def is_exposed(node: Node) -> bool:
    """Whether the caller has `node`'s memory, and so may write to it once the graph has run."""
    return any(is_input(alias) or any(user.op == "output" for user in alias.users) for alias in aliases(node))
