"""The choice of a kernel, for cards that are not there."""

import itertools

import pytest
import torch

from moe_ops._runtime import devices
from moe_ops._runtime.devices import Card

triton = pytest.importorskip("triton")
from moe_ops._kernels.problem import Problem  # noqa: E402
from moe_ops._kernels.select import select  # noqa: E402
from moe_ops._runtime.plan import Described, Planner  # noqa: E402

H100, RTX_3090 = Card(90, 132, 232448, True), Card(86, 82, 101376, False)
LARGE = Problem("product", 128, 131072, 768, 2048, 2, 2, aligned_rows=True, other_order="nk")
MXFP4 = dict(encoding="mxfp4", packed_order="nk")


@pytest.mark.parametrize(
    ("changes", "card", "kernel", "reason"),
    [
        ({}, H100, "hopper_product", "loads ahead"),
        (dict(rank=16, adapter_alike=True), H100, "hopper_product", "loads ahead"),
        (dict(width=1, summing="blockwise"), H100, "hopper_product", "take turns"),
        ({}, RTX_3090, "grouped_mm", "holds no wider tiles"),
        ({}, H100._replace(no_gluon="it is off"), "grouped_mm", "not warp-specialised, as it is off"),
        (dict(rows=512), H100, "grouped_mm", "too few rows"),
        (dict(fused=True), H100, "grouped_mm", "more work joins its epilogue"),
        (dict(aligned_rows=False), H100, "grouped_mm", "TMA cannot read"),
        (dict(cols=128), H100, "grouped_mm", "256 wide would be wasted"),
        (dict(kind="wgrad", groups=1, K=5_000_000), H100, "wgrad", "does not fit"),
        (dict(rank=16), H100, "grouped_mm", "its adapter"),
        (MXFP4 | dict(rows=16384, decodes="nk"), H100, "hopper_product", "decodes the weight"),
        (MXFP4 | dict(rows=1024, decodes="nk"), H100, "grouped_mm", "the main loop decodes"),
        (MXFP4 | dict(rows=16384, decodes="nk", packed_order=None), H100, "grouped_mm", "the main loop decodes"),
        (MXFP4, H100, "hopper_product", "loads ahead"),
        (dict(width=4, out_width=4), H100, "grouped_mm", "small tiles"),
    ],
)
def test_the_kernel_and_the_reason(changes, card, kernel, reason):
    choice = select(LARGE._replace(**changes), card)
    assert choice.kernel == kernel
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("changes", "cluster"),
    [
        ({}, True),
        (dict(rows=16384), False),
        (dict(kind="down_backward"), False),
        (dict(kind="wgrad"), True),
        (dict(kind="wgrad", K=384, cols=768), False),
    ],
)
def test_clusters_need_tiles_to_share(changes, cluster):
    choice = select(LARGE._replace(**changes), H100)
    assert choice.warp_specialized and choice.tiles.cluster == cluster


@pytest.mark.parametrize("kind", ["product", "up_projection", "down_backward", "logit_stats"])
def test_the_stages_fit_a_small_card(kind):
    for rows, cols, width in itertools.product((1, 4096, 2**20), (8, 768, 2880), (1, 2, 4, 8)):
        choice = select(LARGE._replace(kind=kind, rows=rows, cols=cols, width=width), RTX_3090)
        for tiles in (choice.tiles, *choice.variants):
            assert max(tiles.stages - 1, 1) * (tiles.rows + tiles.cols) * tiles.K * width <= RTX_3090.shared_memory


@pytest.mark.parametrize(("stride", "fits"), [(2**34 - 8, True), (2**34, False), (2**35, False)])
def test_rows_too_far_apart_for_a_descriptor_take_pointers(stride, fits):
    rows = Described("x", (2, 64), (stride, 1), torch.bfloat16, True)
    assert Planner(torch.device("meta"), H100).tma_reads(rows) == fits


def test_gluon_needs_a_checked_release_and_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(devices, "interpreting", lambda: False)
    monkeypatch.delenv("MOE_OPS_DISABLE_GLUON", raising=False)
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    assert "not been checked on Triton 3.60" in devices.why_no_gluon()
    monkeypatch.setattr(triton, "__version__", "3.6.1")
    assert not devices.why_no_gluon()
    monkeypatch.setenv("MOE_OPS_DISABLE_GLUON", "1")
    assert devices.why_no_gluon() == "MOE_OPS_DISABLE_GLUON is set"
