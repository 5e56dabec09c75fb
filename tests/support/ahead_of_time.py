"""Compiles the kernels that programs would launch on a card that is not there. Needs TRITON_INTERPRET=0."""

import contextlib

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from moe_ops._ops import library
from moe_ops._runtime.runner import Card, Runner

CARDS = {
    80: Card(80, 108, 166912, False),
    86: Card(86, 84, 101376, False),
    89: Card(89, 128, 101376, False),
    90: Card(90, 132, 232448, True),
    100: Card(100, 148, 232448, True),
    120: Card(120, 170, 101376, True),
}


def compile_for(card, kernel, arguments, config):
    """Specialises the arguments just as a launch would."""
    target = GPUTarget("cuda", card.capability, 32)
    backend = make_backend(target)
    keywords = dict(**arguments, **config.constants, num_warps=config.warps, num_stages=config.stages)
    keywords["enable_fp_fusion"] = True
    bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        **keywords
    )
    options, signature, constants, attributes = kernel._pack_args(backend, keywords, bound, specialization, options)
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=options.__dict__)


class CompilingRunner(Runner):
    """Takes meta tensors. `compiled` collects (kernel name, config, compiled kernel)."""

    def __init__(self, card, *, tunes=False, only=None):
        self.device, self.card, self.tunes, self.only = torch.device("meta"), card, tunes, only
        self.compiled = []

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def full(self, shape, value, dtype):
        return self.empty(shape, dtype)

    def contiguous(self, tensor):
        return tensor.contiguous()

    def hint(self, size):
        return size

    def known(self, condition):
        return condition

    def aligned(self, tensor):
        return True

    def launch(self, kernel, arguments, configs, **unused):
        name = kernel.fn.__name__.removesuffix("_kernel")
        if self.only is None or name in self.only:
            self.compiled += [(name, config, compile_for(self.card, kernel, arguments, config)) for config in configs]


@contextlib.contextmanager
def compiling(runner):
    """Ops on meta tensors send their programs to `runner`, forward and backward."""

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            if op.namespace == "moe" and name in library.PROGRAMS:
                return library.load_program(name)(runner, *args)
            return op(*args, **(kwargs or {}))

    with Mode():
        yield runner.compiled
