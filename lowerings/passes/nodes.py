"""Reads calls in a graph from before autograd, where one operation has many spellings."""

import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

_NAMESPACES = (operator, torch, F, torch._C._nn, torch.Tensor, torch.special)
_SYNONYMS = {"multiply": "mul", "clip": "clamp", "expit": "sigmoid", "split_with_sizes": "split", "_to_copy": "to"}
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "contiguous")
EMPTY = {"empty", "empty_like", "new_empty"}
ZEROS = {"zeros", "zeros_like", "new_zeros"}


def name_of(node: Any) -> str | None:
    """One name for an operator, function, method or ATen op of PyTorch's, "moe.<op>" for ours, else `None`."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    target = node.target
    if isinstance(target, str):
        name = target
    elif isinstance(target, (OpOverload, OpOverloadPacket)):
        packet = target.overloadpacket if isinstance(target, OpOverload) else target
        name = packet._qualified_op_name.replace("::", ".").removeprefix("aten.")
    elif target is getattr and isinstance(node.args[1], str):
        name = node.args[1]
    else:
        name = getattr(target, "__name__", "")
        if not any(getattr(namespace, name, None) is target for namespace in _NAMESPACES):
            return None
    return _SYNONYMS.get(name, name)


def value_of(argument: Any) -> Any:
    """What tracing saw for a node: Dynamo and export record it under different keys. A constant is its own value."""
    if isinstance(argument, Node):
        return argument.meta.get("example_value", argument.meta.get("val"))
    return argument


def is_tensor(argument: Any) -> bool:
    """Whether it is an ordinary tensor. Subclasses such as `DTensor`, and those inside `vmap`, are not."""
    value = value_of(argument)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def tensors_of(node: Any) -> list[Any]:
    value = value_of(node)
    return list(filter(is_tensor, value if isinstance(value, (tuple, list)) else [value]))


def static_int(argument: Any) -> int | None:
    value = value_of(argument)
    if isinstance(value, torch.SymInt):
        return value.node.maybe_as_int()
    return value if isinstance(value, int) else None


def symbols_of(sizes: Iterable[Any]) -> set[Any]:
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}


def needs_grad(*arguments: Any) -> bool:
    return any(argument is not None and value_of(argument).requires_grad for argument in arguments)


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether two shapes are known to be equal. It adds no guard."""
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right, strict=True))


def has_shape(argument: Any, shape: Sequence[Any]) -> bool:
    return is_tensor(argument) and same_shape(value_of(argument).shape, shape)


def bind(node: Any, names: str | Collection[str], signature: Callable[..., Any]) -> dict[str, Any] | None:
    """The arguments under the parameter names of `signature`, if `node` calls one of `names` and they fit."""
    if name_of(node) not in ([names] if isinstance(names, str) else names):
        return None
    try:
        bound = inspect.signature(signature).bind(*node.args, **node.kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return dict(bound.arguments)


def op_arguments(node: Any, op: str) -> dict[str, Any] | None:
    """The arguments by name, if `node` calls this op of ours."""
    if name_of(node) != f"moe.{op}":
        return None
    parameters = getattr(torch.ops.moe, op).default._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def by_position(op: OpOverload, named: dict[str, Any], start: int) -> tuple[Any, ...]:
    """An op's arguments from `start` to the last of `named`, with defaults in the gaps."""
    parameters = op._schema.arguments[start:]
    end = max([parameter.name for parameter in parameters].index(name) for name in named) + 1
    return tuple(named.get(parameter.name, parameter.default_value) for parameter in parameters[:end])


def input_of(node: Any, names: Collection[str]) -> Node | None:
    """The first argument, if `node` calls one of `names` and leaves that tensor on its device."""
    source = node.args[0] if name_of(node) in names and node.args else None
    if not (isinstance(source, Node) and is_tensor(source) and is_tensor(node)):
        return None
    return source if value_of(source).device == value_of(node).device else None


def cast_source(node: Any) -> Node | None:
    """The input of a call that changes at most the floating-point dtype and the strides."""
    source = input_of(node, _CASTS)
    return source if source and value_of(source).is_floating_point() and value_of(node).is_floating_point() else None


def wide_cast_source(node: Any) -> Node | None:
    """As `cast_source`, for a cast that is neither from nor to fp8."""
    source = cast_source(node)
    return source if source and min(value_of(source).itemsize, value_of(node).itemsize) > 1 else None


def reshape_source(node: Any) -> Node | None:
    """The input of a call that keeps every element, in order."""
    source = input_of(node, _RESHAPES)
    if name_of(node) == "getitem" and takes_all(index_of(node)):
        source = input_of(node, ["getitem"])
    # `view` also reinterprets bits.
    return source if source and value_of(source).dtype == value_of(node).dtype else None


def transpose_source(node: Any) -> Node | None:
    """The input of a call that swaps the last two of three dimensions."""
    name, source = name_of(node), input_of(node, ("mT", "transpose", "permute"))
    if source is None or value_of(source).ndim != 3 or node.kwargs:
        return None
    dims = () if name == "mT" else node.args[1] if isinstance(node.args[-1], (tuple, list)) else node.args[1:]
    if not all(isinstance(dim, int) for dim in dims):
        return None
    return source if [dim % 3 for dim in dims] in ([], [1, 2], [2, 1], [0, 2, 1]) else None


def index_of(getitem: Node) -> tuple[Any, ...]:
    return getitem.args[1] if isinstance(getitem.args[1], tuple) else (getitem.args[1],)


def takes_all(index: Iterable[Any]) -> bool:
    return all(item is None or item is ... or (isinstance(item, slice) and item == slice(None)) for item in index)


def result_of(node: Any, name: str, place: int) -> Node | None:
    """The call, if `node` is that one of the results of a call of this name."""
    return (
        node.args[0] if name_of(node) == "getitem" and name_of(node.args[0]) == name and node.args[1] == place else None
    )


def either_order(node: Any, name: str) -> list[tuple[Any, ...]]:
    """The two operands and the same two swapped, if `node` is a plain `add` or `mul`, as `name` says."""
    return [node.args, node.args[::-1]] if name_of(node) == name and len(node.args) == 2 and not node.kwargs else []


def peel(node: Node, *steps: Callable[[Any], Node | None]) -> Node:
    """Follow `steps` towards the inputs for as long as one applies."""
    while source := next(filter(None, (step(node) for step in steps)), None):
        node = source
    return node


def sources_of(node: Node) -> list[Node]:
    """The inputs whose elements a call reads. Of the others, as in `x.type_as(other)`, it takes a description."""
    name = name_of(node)
    inputs = [] if name in EMPTY | ZEROS else node.all_input_nodes[:1] if name in _CASTS else node.all_input_nodes
    return list(filter(tensors_of, inputs))


def steps_to(last: Node, *operands: Any) -> list[Node]:
    """The calls that lie between `operands` and `last`, in the graph's order."""
    found, pending = set(), [last]
    while pending:
        if (node := pending.pop()) not in found and node not in operands and not is_input(node):
            found.add(node)
            pending += sources_of(node)
    return sorted(found - {last})


def holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether `dtype` represents every value of `other`, both being floating-point."""
    return dtype == other or dtype.itemsize > other.itemsize
