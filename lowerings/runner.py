"""Runs a kernel program on Inductor's graph values, so that each launch becomes a template or an external call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import sympy
import torch
from torch import Tensor
from torch._inductor import config, ir, lowering
from torch._inductor.select_algorithm import autotune_select_algorithm
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from moe_ops._ops.common.external import DIRECT_CALL
from moe_ops._runtime import devices, external
from moe_ops._runtime.launch import is_gluon
from moe_ops._runtime.runner import Config, Runner, map_parts

from . import template

# The size to choose tiles for when nothing is known before run time, as after an expert-parallel exchange.
_UNKNOWN_SIZE = 1 << 16
_CONVERT = torch.ops.prims.convert_element_type.default
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten.unsqueeze.default)


def to_size(expression: Any) -> Any:
    """An `int`, or a `SymInt` on which programs can do arithmetic."""
    expression = V.graph.sizevars.simplify(sympy.sympify(expression))
    if expression.is_number:
        return int(expression)
    return V.graph.sizevars.shape_env.create_symintnode(expression, hint=None)


def _to_expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Value:
    """As much of a tensor as programs read. One from `empty` has no node until a launch fills it."""

    def __init__(self, shape: Sequence[Any], dtype: torch.dtype, node: Any = None) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.node = node

    @staticmethod
    def of(node: Any) -> "Value":
        return Value([to_size(size) for size in node.get_size()], node.get_dtype(), node)

    def stored(self) -> Any:
        """The node as a view of memory whose layout is settled."""
        stored = ir.ExternKernel.realize_input(self.node)
        if ir.is_storage_and_layout(stored):
            ir.as_storage_and_layout(stored, freeze=True)
        if not isinstance(self.node, ir.TensorBox) or stored.get_name() != self.node.maybe_get_name():
            self.node = ir.TensorBox(stored)
        return stored

    def stride(self, dim: int | None = None) -> Any:
        if self.node is None:
            strides = ir.FlexibleLayout.contiguous_strides([_to_expression(size) for size in self.shape])
        else:
            strides = self.stored().get_stride()
        return tuple(map(to_size, strides)) if dim is None else to_size(strides[dim])

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def mT(self) -> "Value":
        rank = len(self.shape)
        self.stored()
        return Value.of(lowering.permute(self.node, [*range(rank - 2), rank - 1, rank - 2]))


def _value(tensor: Tensor) -> Value:
    return cast(Value, tensor)


def _pointwise_dtypes(node: Node) -> set[torch.dtype]:
    """The dtypes in the pointwise work that follows `node`, any of which Inductor may add to its kernel."""
    dtypes: set[torch.dtype] = set()
    pending, seen = [node], {node}
    while pending:
        for user in pending.pop().users.keys() - seen:
            pointwise = user.target is _CONVERT or torch.Tag.pointwise in getattr(user.target, "tags", ())
            if pointwise and isinstance(value := user.meta.get("val"), Tensor):
                dtypes.add(value.dtype)
            if pointwise or user.target in _RESHAPES:
                seen.add(user)
                pending.append(user)
    return dtypes


class TemplateRunner(Runner):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        card = devices.card_of(device)
        # The C++ wrapper gives kernels too little scratch memory for descriptors made on the device.
        self.card = card._replace(tma=False) if V.graph.cpp_wrapper else card
        self.tunes = config.max_autotune or config.max_autotune_gemm
        self._epilogue_dtypes = _pointwise_dtypes(V.graph.current_node)
        self.fuses_epilogues = bool(self._epilogue_dtypes)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return cast(Tensor, Value(shape, dtype))

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
        node = lowering.full([_to_expression(size) for size in shape], value, dtype=dtype, device=self.device)
        return cast(Tensor, Value(shape, dtype, node))

    def contiguous(self, tensor: Tensor) -> Tensor:
        if _value(tensor).node is None:
            return tensor
        return cast(Tensor, Value.of(ir.TensorBox(ir.ExternKernel.require_contiguous(_value(tensor).stored()))))

    def hint(self, size: int) -> int:
        return V.graph.sizevars.optimization_hint(_to_expression(size), fallback=_UNKNOWN_SIZE)

    def known(self, condition: bool) -> bool:
        return statically_known_true(condition)

    def aligned(self, tensor: Tensor) -> bool:
        value = _value(tensor)
        if value.node is None:
            return True
        stored = value.stored()
        offset = to_size(stored.get_layout().offset) * value.element_size()
        return stored.get_name() not in V.graph.unaligned_buffers and self.known(offset % 16 == 0)

    def node_of(self, value: Value) -> Any:
        """The value's node, allocated now if nothing has filled it."""
        if value.node is None:
            sizes = [_to_expression(size) for size in value.shape]
            strides = ir.FlexibleLayout.contiguous_strides(sizes)
            # Without a dimension, Inductor would spend a launch on filling it.
            made = lowering.empty_strided(sizes or [1], strides or [1], dtype=value.dtype, device=self.device)
            value.node = made if sizes else lowering.view(made, [])
        return value.node

    def launch(
        self,
        kernel: Any,
        arguments: Mapping[str, Any],
        configs: Sequence[Config],
        *,
        result: str | None = None,
        updates: Sequence[str] = (),
        samples: Mapping[str, Callable[[], Tensor]] | None = None,
    ) -> None:
        # A tile is stored through shared memory, where a 16-bit product's stages leave no room for 8-byte elements.
        if result and arguments[result].element_size() < 8 and any(d.itemsize >= 8 for d in self._epilogue_dtypes):
            result = None
        values: dict[str, Value] = {}
        for name, argument in arguments.items():
            if name != result:
                map_parts(lambda name, part: isinstance(part, Value) and values.setdefault(name, part), name, argument)
        written = [name for name, value in values.items() if value.node is None or name in updates]
        for value in values.values():
            self.node_of(value)
        inputs = {name: value.stored() for name, value in values.items()}
        # No template can hold a Gluon kernel, or edited PTX. The edit is worth a call, unless that loses a fusion.
        edited = configs[0].whole_lines and result is None and self.card.tma and not self.card.no_gluon
        if edited or is_gluon(kernel):
            return _call_externally(kernel, arguments, configs[0], inputs, written)

        symbols: list[sympy.Expr] = []
        used: dict[str, Any] = {}

        def spelled(name: str, part: Any) -> Any:
            if isinstance(part, torch.SymInt):
                symbols.append(part.node.expr)
                return template.call_size(len(symbols))
            return template.Source(name) if isinstance(part, Value) else part

        # A kernel argument has its buffer's dtype, which a view may have changed.
        bindings = {
            name: f"{name}.to(tl.pointer_type({triton_type(node.get_dtype())}))"
            for name, node in inputs.items()
            if node.get_dtype() != V.graph.get_dtype(node.get_name())
        }
        for name, argument in arguments.items():
            if not isinstance(argument, Value):
                bindings[name] = template.source_of(map_parts(spelled, name, argument), used)
        configs = configs if self.tunes else configs[:1]
        constants = [
            {name: template.source_of(value, used) for name, value in each.constants.items()} for each in configs
        ]

        output = Value((1,), torch.float32) if result is None else arguments[result]
        layout = ir.FixedLayout(self.device, output.dtype, [_to_expression(size) for size in output.shape])
        wide = any(value.dtype == torch.float64 for value in (output, *values.values()))
        derived = template.derive(kernel, list(inputs), bindings, result, used)
        choices: list[Any] = []
        for each, own_constants in zip(configs, constants, strict=True):
            error = derived.maybe_append_choice(
                choices,
                input_nodes=list(inputs.values()),
                layout=layout,
                mutated_inputs=[inputs[name] for name in written] or None,
                call_sizes=[_to_expression(each.ctas), *symbols],
                num_warps=each.warps,
                num_stages=each.stages,
                ACC_TYPE="tl.float64" if wide else "tl.float32",
                **own_constants,
            )
            if error is not None:
                raise error
        makers = {
            index: _sample_maker(samples[name]) for index, name in enumerate(inputs) if samples and name in samples
        }
        selected = autotune_select_algorithm(derived.name, choices, list(inputs.values()), layout, input_gen_fns=makers)
        # Releases after 2.11 also return the choice.
        output.node = selected[0] if isinstance(selected, tuple) else selected


def _call_externally(
    kernel: Any, arguments: Mapping[str, Any], config: Config, inputs: Mapping[str, Any], written: Sequence[str]
) -> None:
    reads = [name for name in inputs if name not in written]
    places, sizes = [*reads, *written], []

    def placed(name: str, part: Any) -> Any:
        if isinstance(part, torch.SymInt):
            sizes.append(part.node.expr)
            return external.Operand(len(places) + len(sizes) - 1)
        return external.Operand(places.index(name)) if isinstance(part, Value) else part

    described = {name: map_parts(placed, name, argument) for name, argument in arguments.items()}
    description = external.describe(kernel, described, config._replace(ctas=placed("", config.ctas)))
    first, *others = (inputs[name] for name in reads)
    writes = [inputs[name] for name in written]
    ir.FallbackKernel.create(torch.ops.moe._launch.default, first, others, writes, sizes, description)
    cast(ir.FallbackKernel, V.graph.operations[-1]).python_kernel_name = DIRECT_CALL


def _sample_maker(sample: Callable[[], Tensor]) -> Callable[[Any], Tensor]:
    def make(node: Any) -> Tensor:
        # The kernel adds the view's offset itself.
        offset = V.graph.sizevars.optimization_hint(node.get_layout().offset, fallback=0)
        data = sample().to(node.get_dtype())
        return torch.nn.functional.pad(data.flatten(), (offset, 0)) if offset else data

    return make
