"""Compiles the kernels that programs would launch on a card that is not there. Needs TRITON_INTERPRET=0."""

import contextlib
import os

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from moe_ops._ops.common import library
from moe_ops._runtime import devices
from moe_ops._runtime.devices import Card
from moe_ops._runtime.plan import Described, Planner
from moe_ops._runtime.ptx import reassemble

CARDS = {
    80: Card(80, 108, 166912, False),
    86: Card(86, 84, 101376, False),
    89: Card(89, 128, 101376, False),
    90: Card(90, 132, 232448, True, devices.why_no_gluon()),
    100: Card(100, 148, 232448, True),
    120: Card(120, 170, 101376, True),
}


def skip_optimising():
    """For the rest of the process. LLVM's and ptxas's optimisers take much of the time, and change no shared memory."""
    from triton._C.libtriton import llvm

    os.environ.update(DISABLE_PTXAS_OPT="1", TRITON_DISABLE_LINE_INFO="1")
    llvm.OPTIMIZE_O3 = llvm.OPTIMIZE_O0


def _source_for(card, launch):
    """Specialises the arguments just as the launch would."""
    kernel, target = launch.kernel, GPUTarget("cuda", card.capability, 32)
    backend = make_backend(target)
    keywords = launch.keywords(launch.examples.values())
    bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        **keywords
    )
    options, signature, constants, attributes = kernel._pack_args(backend, keywords, bound, specialization, options)
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, attributes)
    return source, target, options


def compile_for(card, launch):
    source, target, options = _source_for(card, launch)
    compiled = triton.compile(source, target=target, options=options.__dict__)
    reassemble(compiled, launch.config.whole_lines)
    return compiled


def translate_for(card, launch):
    """Only the front end, which is quick, and in which Gluon's releases differ most."""
    source, target, options = _source_for(card, launch)
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    code = backend.get_codegen_implementation(options)
    return source.make_ir(target, options, code, backend.get_module_map(), context), backend, options


def laid_out(card, launch):
    """A Triton kernel's text once the compiler has chosen its layouts."""
    module, backend, options = translate_for(card, launch)
    module = backend.make_ttir(module, {}, options, card.capability)
    return str(backend.make_ttgir(module, {}, options, card.capability))


def name_of(launch):
    return launch.kernel.fn.__name__.removesuffix("_kernel")


class _TuningPlanner(Planner):
    """Plans a launch for each configuration that autotuning would time."""

    tunes = True

    def launch(self, kernel, arguments, configs, **unused):
        for config in configs:
            super().launch(kernel, arguments, [config])


_planning = []


def plan(program, *arguments):
    """Inside `planning`, adds the launches of a program that no op names."""
    _planning[-1](lambda run, given: program(run, *given), arguments)


@contextlib.contextmanager
def planning(card, *, tunes=False):
    """Yields a list that collects what ops on meta tensors would launch on `card`, forward and backward."""
    launches = []

    def described(each):
        is_tensor = isinstance(each, torch.Tensor)
        return Described("", each.shape, each.stride(), each.dtype, True) if is_tensor else each

    def add(program, arguments):
        planner = (_TuningPlanner if tunes else Planner)(torch.device("meta"), card)
        program(planner, [*map(described, arguments)])
        launches.extend(planner.launches)

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            inner = library.INNER_OPS.get(op.overloadpacket.__name__) if op.namespace == "moe" else None
            if inner is not None and inner.has_program:
                add(inner.program, args)
            elif inner is not None:
                # Its loop calls other ops, which may have programs.
                with self:
                    return inner.in_pytorch(args)
            return op(*args, **(kwargs or {}))

    _planning[:] = [add]
    with Mode():
        yield launches
