"""The code that Inductor generates for an H100, at full size, put through Triton's compiler. Needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import moe_ops

from ..support import HAS_GPU, HAS_TRITON
from ..support.kernel_names import WARP_SPECIALIZED, WARP_SPECIALIZED_LAYER
from ..support.paths import op_calls_in

pytestmark = pytest.mark.skipif(HAS_GPU or not HAS_TRITON, reason="stands in for a GPU, and needs Triton")

T, K, E, H, I = 8200, 8, 128, 2048, 768
PRODUCTS = ("up_projection", "grouped_mm", "down_backward", "wgrad")
EPILOGUES = {
    "none": lambda y, residual: y,
    "residual": lambda y, residual: F.silu(y) + residual,
    "fp32": lambda y, residual: y.float() * residual,
    "fp64": lambda y, residual: y.double(),
}


def features(kernel):
    return {"shared": kernel.metadata.shared, "wgmma": "wgmma" in (ptx := kernel.asm["ptx"]), "tma": ".tensor." in ptx}


def describe_all():
    from moe_ops._lowerings import explain
    from moe_ops._runtime import devices

    from ..support import ahead_of_time, fake_cuda

    fake_cuda.pretend()
    ahead_of_time.skip_optimising()

    def tensor(*shape, dtype=torch.bfloat16, trained=False):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)

    def describe(function, *examples, unbacked=()):
        code = fake_cuda.wrapper_code(function, *examples, dynamic=[T], unbacked=unbacked)
        compiled = [features(kernel) for kernel in fake_cuda.compile_templates(code, PRODUCTS)]
        # Triton's allocator belongs to the thread, so each call must set it.
        assert "triton.set_allocator(" in code[code.index("def call(") : code.index(".run(")]
        return {"launches": explain._launches(code), "ops": op_calls_in(code), "compiled": compiled}

    def step(x, probs, w_up, w_down, ids, upstream):
        out = moe_ops.experts(x, ids, probs, w_up, w_down)
        return out, *torch.autograd.grad(out, (x, probs, w_up, w_down), upstream)

    def product(epilogue):
        return lambda x, w, offsets, residual: (epilogue(moe_ops.grouped_mm(x, w.mT, offsets), residual),)

    leaves = [tensor(*shape, trained=True) for shape in [(T, H), (T, K), (E, 2 * I, H), (E, H, I)]]
    operands = tensor(T, H), tensor(8, 2 * I, H), tensor(8, dtype=torch.int32), tensor(T, 2 * I)
    routed = *leaves, tensor(T, K, dtype=torch.int64), tensor(T, H)

    def scaled(xq, wq, *rest):
        return (moe_ops.scaled_grouped_mm(xq, wq.mT, *rest),)

    blocks = [tensor(*shape, dtype=torch.float8_e4m3fn) for shape in ((T, H), (8, 2 * I, H))]
    blocks += [tensor(*shape, dtype=torch.float32) for shape in ((T, H // 128), (8, H // 128, 2 * I // 128))]
    blocks.append(tensor(8, dtype=torch.int32))

    def packed(x, data, scale, offsets):
        return (moe_ops.grouped_mm(x, moe_ops.QuantizedWeight("mxfp4", data, scale).mT, offsets),)

    codes = [tensor(E, I, H // each, dtype=torch.uint8) for each in (2, 32)]
    found = {name: describe(product(epilogue), *operands) for name, epilogue in EPILOGUES.items()}
    found |= {"layer": describe(step, *routed), "blocks": describe(scaled, *blocks)}
    found["unbacked"] = describe(product(EPILOGUES["none"]), *operands, unbacked=[T])
    few_rows = fake_cuda.wrapper_code(packed, tensor(4 * E, H), *codes, tensor(E, dtype=torch.int32))
    found["hinted"] = {"launches": explain._launches(few_rows), "ops": op_calls_in(few_rows), "compiled": []}
    devices.card_of.cache_clear()
    with mock.patch.dict(os.environ, MOE_OPS_DISABLE_GLUON="1"):
        found |= {"layer, no Gluon": describe(step, *routed), "blocks, no Gluon": describe(scaled, *blocks)}
    return found


@pytest.fixture(scope="module")
def described():
    run = subprocess.run(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


def test_generated_code(described):
    """One test, so that parallel test processes do not each compile it all."""
    from moe_ops._runtime.devices import GLUON_RELEASES

    launches = {
        name: [each.removeprefix("moe_ops.") for each in graph["launches"]] for name, graph in described.items()
    }
    others = {"count", "place", "schedule", "unpermute"}
    assert set(launches["layer, no Gluon"]) == {*PRODUCTS, *others, "permute"}
    assert len(launches["layer, no Gluon"]) == 14
    assert launches["blocks, no Gluon"] == launches["residual"] == launches["fp32"] == ["schedule", "grouped_mm"]
    assert launches["fp64"][:-1] == ["schedule", "grouped_mm"]
    if pytest.importorskip("triton").__version__.startswith(GLUON_RELEASES):
        # No template holds a Gluon kernel, so those launches are calls, and the rest stay templates.
        assert set(launches["layer"]) == WARP_SPECIALIZED_LAYER | others
        assert len(launches["layer"]) == 12
        assert (launches["none"], launches["blocks"]) == (
            ["schedule", "hopper_product"],
            ["schedule", "hopper_product"],
        )
        assert launches["unbacked"] == launches["none"]
        assert (launches["hinted"], described["hinted"]["ops"]) == (["schedule", "grouped_mm"], ["_launch"])
    for name in described.keys() - {"hinted"}:
        graph = described[name]
        calls = sum(each in WARP_SPECIALIZED for each in launches[name])
        assert graph["ops"] == ["_launch"] * calls, name
        assert graph["compiled"] or calls, name
        for kernel in graph["compiled"]:
            assert kernel["shared"] <= 232448, name
            assert kernel["wgmma"], name
            assert kernel["tma"], name


if __name__ == "__main__":
    print(json.dumps(describe_all()))
