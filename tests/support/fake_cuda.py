"""Generates Inductor's CUDA code for an H100 that is not there, and compiles its templates. Needs TRITON_INTERPRET=0.

`pretend` patches torch for good, so this belongs in a process of its own.
"""

import re
import types

import torch
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.source import LocalSource
from torch._inductor import config, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    gcnArchName="",
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 << 20,
)


def pretend():
    torch.utils._triton.triton_hash_with_backend = lambda: "absent"
    torch.utils._triton.has_triton = scheduler.has_triton = lambda: True
    torch.cuda.get_device_properties = lambda device=None: H100
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.current_device = lambda: 0
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.Worker.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.get_compute_capability = staticmethod(lambda device=None: 90)
    triton_helpers.set_driver_to_gpu = lambda: None
    config.compile_threads = 1


def wrapper_code(function, *examples, dynamic=(), unbacked=()):
    """`examples` are meta tensors. `function` is traced on those, then lowered for CUDA tensors like them.

    Autograd needs a driver for CUDA tensors, but none for meta ones. Sizes in `dynamic` and `unbacked` become symbols.
    """
    mode = FakeTensorMode(shape_env=(sizes := ShapeEnv()))
    symbols = {
        size: sizes.create_symintnode(sizes.create_symbol(size, LocalSource(f"n{size}"), DimDynamic.DYNAMIC), hint=size)
        for size in dynamic
    }

    symbols |= {size: sizes.create_unbacked_symint() for size in unbacked}
    sizes.pending_fresh_unbacked_symbols.clear()
    for size in unbacked:
        torch._check(symbols[size] >= 0)

    def fakes(device):
        shapes = [[symbols.get(size, size) for size in example.shape] for example in examples]
        return [
            torch.empty(shape, dtype=each.dtype, device=device) for shape, each in zip(shapes, examples, strict=True)
        ]

    with mode:
        on_meta = [fake.requires_grad_(each.requires_grad) for fake, each in zip(fakes("meta"), examples, strict=True)]
        traced = make_fx(lambda sizes, tensors: function(*tensors))([*symbols.values()], on_meta)
        for node in traced.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cuda:0"))
        traced.graph.set_codegen(torch.fx.graph.CodeGen())
        traced.recompile()
        inputs = [*symbols.values(), *fakes("cuda:0")]
        with torch.no_grad():
            module = make_fx(traced, select_decomp_table())(*inputs)
    module.graph.eliminate_dead_code()
    graph = GraphLowering(module, inputs, shape_env=sizes, is_inference=True)
    with (
        V.set_fake_mode(mode),
        V.set_graph_handler(graph),
        V.set_debug_handler(DebugContext()),
        V.set_extern_kernel_nodes([]),
    ):
        graph.run(*inputs)
        return graph.codegen()[0].value


def compile_templates(code, names):
    """Our kernels in `code` that have one of these names, compiled for sm_90 as Inductor would."""
    # A kernel's module is quoted in the wrapper on torch 2.11, and written straight into it later.
    ends = r"(?=^'''|^# kernel path|^async_compile\.wait)"
    for source in re.findall(rf"^@triton_heuristics\..*?{ends}", code, re.DOTALL | re.MULTILINE):
        if any(f"# moe_ops kernel: {name}\n" in source for name in names):
            module = PyCodeCache.load(TritonKernel.gen_common_triton_imports() + source)
            kernel = getattr(module, re.search(r"^def (\w+)", source, re.MULTILINE)[1])
            meta, (launch,) = kernel.triton_meta, kernel.configs
            options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages, "sanitize_overflow": False}
            program = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
            yield triton.compile(program, target=GPUTarget("cuda", 90, 32), options=options)
