"""The exchange on the Triton kernels, in a group of one: NCCL on a GPU, or else gloo and the interpreter.

One rank runs the same collectives as many do, and under `torch.compile` learns its row counts from them.
"""

import re
import warnings

import pytest
import torch
import torch.distributed as dist

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from moe_ops import parallel

from ..support import HAS_GPU
from ..support.gloo import group_of_one
from ..support.kernel_names import WARP_SPECIALIZED
from ..support.paths import generated_code, op_calls_in, templates_in
from .scenarios import experts, loss, modules
from .scenarios.registry import Collectives

pytestmark = [pytest.mark.gpu] if HAS_GPU else []
# Widths that the card's fastest loads take, and several tiles of rows. The interpreter gets less.
TOKENS, WIDTHS = (300, (256, 128)) if HAS_GPU else (9, (16, 16))
PRODUCTS = {"up_projection", "grouped_mm", "wgrad"}


@pytest.fixture(scope="module", autouse=True)
def _group(tmp_path_factory):
    with group_of_one(tmp_path_factory.mktemp("group") / "store"):
        yield


def step(kernels, layer=parallel.experts, tokens=TOKENS, **options):
    experts.check([tokens], layer, device=kernels.device, dtype=torch.bfloat16, widths=WIDTHS, **options)


@pytest.mark.parametrize(("rows_per_pair", "exchanges"), [(None, 7), (2 * TOKENS, 6)], ids=["counted", "fixed"])
def test_eager(kernels, rows_per_pair, exchanges):
    with Collectives() as seen:
        step(kernels, rows_per_pair=rows_per_pair, weight_dtype=torch.float32, bias=True)
    assert seen.names == ["all_to_all_single"] * exchanges
    kernels.assert_ran(*PRODUCTS)
    step(kernels, rows_per_pair=rows_per_pair, ids_in=(-1, 0))
    step(kernels, rows_per_pair=rows_per_pair, tokens=0)


def test_fp8_on_the_wire(kernels):
    step(kernels, fp8="block", tolerance=0.15, exchange=parallel.AllToAll(chunks=2))
    kernels.assert_ran("dequantize")


def test_fp16(kernels):
    experts.check([TOKENS], device=kernels.device, dtype=torch.float16, widths=WIDTHS, bias=True)
    kernels.assert_ran(*PRODUCTS)


def test_compiled_kernels_take_unbacked_row_counts(kernels):
    compiled = torch.compile(parallel.experts, fullgraph=True)
    with generated_code() as codes:
        step(kernels, compiled)
        # The same graph, with one expert in use and then with no rows at all.
        step(kernels, compiled, ids_in=(3, 4))
        step(kernels, compiled, ids_in=(-1, 0))
    forward, backward = codes
    assert set(kernels.launched) <= WARP_SPECIALIZED and set(op_calls_in(forward + backward)) <= {"_launch"}
    assert all(map(kernels.ran, PRODUCTS))
    for code, exchanges in ((forward, 4), (backward, 3)):
        assert code.count("all_to_all_single.default(") == exchanges
        # Inductor names unbacked sizes u0, u1, ...
        launches = re.findall(r"^\s*(?:triton_\w+\.run|torch\.ops\.moe\._launch\.directly)\((.*)", code, re.MULTILINE)
        assert sum(bool(re.search(r"\bu\d+\b", arguments)) for arguments in launches) >= 3


def test_a_graph_for_no_tokens_keeps_every_exchange(kernels):
    """Its results are known to be empty, but other ranks wait for it."""
    with generated_code() as codes:
        step(kernels, torch.compile(parallel.experts, fullgraph=True), tokens=0)
    assert [code.count("all_to_all_single.default(") for code in codes] == [4, 3]


def test_fixed_rows_compile_without_a_wait(kernels):
    with generated_code() as codes:
        step(kernels, torch.compile(parallel.experts, fullgraph=True), rows_per_pair=2 * TOKENS)
    assert not kernels.launched
    assert {name for code in codes for name in templates_in(code)} >= PRODUCTS
    assert not any(".item()" in code for code in codes)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows_per_pair", "waits"), [(None, 1), (64, 0)], ids=["counted", "fixed"])
def test_waits(kernels, rows_per_pair, waits):
    shapes = (32, 64), (32, 2), (4, 128, 64), (4, 64, 64)
    x, *rest = (torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    ids = torch.randint(4, (32, 2), device="cuda")

    def run():
        parallel.experts(x, ids, *rest, num_experts=4, rows_per_pair=rows_per_pair).sum().backward()

    run()  # compiles the kernels and opens the communicator
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == waits
    kernels.assert_ran(*PRODUCTS)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_loss(kernels, compiled):
    function = torch.compile(parallel.linear_cross_entropy, fullgraph=True, disable=not compiled)
    with generated_code() as codes:
        loss.check([37], function, device=kernels.device, dtype=torch.bfloat16, **loss.OPTIONS)
    assert "logit_stats" in (templates_in(codes[0]) if compiled else kernels.launched)


def test_style_under_fsdp(kernels):
    module, single = modules.fully_sharded(1, torch.bfloat16, device=kernels.device)
    modules.check_step(module, single, [9], dtype=torch.bfloat16, device=kernels.device)
    kernels.assert_ran(*PRODUCTS)
