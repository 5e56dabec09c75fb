"""Compiles ahead of time all that the ops would launch on each card, and checks its shared memory and waits.

`python -m tests.kernels.shared_memory` covers every case and every autotuning variant, in some minutes. `--defaults`
leaves out the variants, and `--quick` also keeps only the cases that CI runs, and one launch of each
kernel for each tile shape and set of dtypes. Every kernel is then still compiled for every card, but cards of one
generation share a further launch of it that is the same on both. Capabilities such as `90` select cards.
`--front-end` instead puts every case's Gluon launches through the compiler's first stage alone.
"""

import itertools
import os
import re
import sys

os.environ["TRITON_INTERPRET"] = "0"

import torch

import moe_ops
from moe_ops._kernels.layer.low_rank import low_rank, low_rank_backward
from moe_ops._kernels.layer.norm import norm, norm_backward
from moe_ops._kernels.layer.rotary import rotary
from moe_ops._kernels.routing import fetch
from moe_ops._runtime.launch import Launch, Pointer
from moe_ops._runtime.plan import Described, Planner
from moe_ops._runtime.runner import map_parts

from ..support.ahead_of_time import CARDS, compile_for, name_of, planning, skip_optimising, translate_for
from . import exchange_cases, head_cases, lora_cases, quant_cases, router_cases

BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
T, H, E, V = 8192, 1024, 8, 32001


def meta(*shape, dtype=BF16, trained=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def ints(*shape):
    return meta(*shape, dtype=torch.int64)


def backward(*results):
    results = [each for each in results if each.requires_grad]
    if results:
        torch.autograd.backward(results, [torch.empty_like(each) for each in results])


def layer(tokens=T, inner=256, dtype=BF16, master=None, trained=True, gated=True, **options):
    shapes = (inner * (1 + gated), H), (H, inner)
    weights = [meta(E, *shape, dtype=master or dtype, trained=trained) for shape in shapes]
    x, probs = meta(tokens, H, dtype=dtype, trained=trained), meta(tokens, 2, dtype=FP32, trained=trained)
    backward(moe_ops.experts(x, ints(tokens, 2), probs, *weights, **options))


def adapters(inner, rank):
    shapes = dict(up_lora=(2 * inner, H), down_lora=(H, inner))
    return {name: lora_cases.adapter(*shape, rank, BF16) for name, shape in shapes.items()}


def split_layer(tokens=T, trained=True, are_sorted=False, **options):
    gate, up, down = (meta(E, *shape, trained=trained) for shape in ((768, H), (768, H), (H, 768)))
    x, choices = meta(tokens, H, trained=trained), (ints(tokens, 2), meta(tokens, 2, dtype=FP32, trained=trained))
    if are_sorted:
        return backward(moe_ops.grouped_mlp(x, up, down, ints(E), w_gate=gate, **options))
    return backward(moe_ops.experts(x, *choices, up, down, w_gate=gate, **options))


def product(out_dtype=None, **options):
    x, w, bias = meta(T, H, trained=True), meta(E, H, H, dtype=FP32, trained=True), meta(E, H, trained=True)
    backward(moe_ops.grouped_mm(x, w, ints(E), bias, out_dtype=out_dtype, **options))


def movement():
    routing, probs = moe_ops.route_mask(meta(T, E, dtype=torch.bool), 2 * T), meta(T, E, dtype=FP32, trained=True)
    rows = moe_ops.permute(meta(T, H, trained=True), routing)
    backward(moe_ops.unpermute(rows, routing, probs), moe_ops.permute_probs(probs, routing))
    backward(moe_ops.sort_chunks(meta(T, H, trained=True), ints(E), ints(E)))


def scaled(x_block, w_block, **options):
    (xq, x_scale), (wq, w_scale) = moe_ops.quantize(meta(T, H), x_block), moe_ops.quantize(meta(E, H, H).mT, w_block)
    moe_ops.scaled_grouped_mm(xq, wq, x_scale, w_scale, ints(E), meta(E, H), **options)


def head(function, dtype=BF16, **options):
    result = function(
        meta(4096, H, dtype=dtype, trained=True), meta(V, H, dtype=dtype, trained=True), ints(4096), **options
    )
    backward(*(result if isinstance(result, tuple) else [result]))


def launch_of(program, tensors, *options, place=0):
    """For the kernels that no op launches."""
    planner = Planner(torch.device("meta"), CARDS[80])
    program(planner, [*(Described("", each.shape, each.stride(), each.dtype, True) for each in tensors), *options])
    return planner.launches[place]


def factors(rank):
    return meta(rank, H, dtype=FP32), meta(H, rank, dtype=FP32)


ROW, BLOCK = ((1, -1), (-1, 1)), ((1, 128), (128, 128))
# A forward and a backward of every public op. `test_other_cards.py` checks that no kernel is missing.
QUICK = {
    "offloaded experts": lambda: fetch.launch_for(
        *[[torch.empty(8, 4096, dtype=torch.uint8)]] * 2, torch.arange(4), 16
    ),
    "layer": lambda: layer(inner=2048, master=FP32),
    "a small step": lambda: layer(tokens=100),
    "one token": lambda: layer(tokens=1, trained=False, up_bias=meta(E, 512), down_bias=meta(E, H)),
    "separate gate": lambda: split_layer(activation="swiglu_clamp_after"),
    "movement": movement,
    "rotary embedding": lambda: launch_of(rotary, (meta(T * 32, 128), meta(T * 4, 128), *meta(2, T, 64)), 32, 4, True),
    "adapted linear layer": lambda: launch_of(low_rank, (*meta(2, T, H), *factors(32)), 2.0),
    "its factors' gradients": lambda: launch_of(
        low_rank_backward, (*meta(3, T, H), meta(T, 32), *factors(32)), 2.0, True, True, place=1
    ),
    "norm": lambda: launch_of(norm, (*meta(2, T, H), meta(H)), 1e-6),
    "norm's gradient": lambda: launch_of(norm_backward, (*meta(3, T, 128), meta(128)), 1e-6, True),
    "fp32 results": lambda: product(FP32),
    "added gradient": lambda: moe_ops.grouped_mm_wgrad_(meta(E, H, H, dtype=FP32), meta(T, H), meta(T, H), ints(E)),
    "row recipe": lambda: product(fp8="row"),
    "block recipe": lambda: product(fp8="block"),
    "fp8 layer": lambda: layer(inner=2048, fp8="block", trained=False),
    "short sums": lambda: scaled(*ROW, use_fast_accum=True),
    "loss": lambda: head(moe_ops.linear_cross_entropy, softcap=30.0),
    "log-probabilities": lambda: head(moe_ops.token_logprobs),
}
OTHERS = {
    "gathered layer": layer,
    "interleaved layer": lambda: layer(activation="swiglu_oss", inner=2048, up_bias=meta(E, 4096)),
    "separate gate, a small step": lambda: split_layer(tokens=100),
    "separate gate, one token": lambda: split_layer(tokens=1, trained=False, activation="swiglu_oss_halves"),
    "capped gate": lambda: layer(activation="swiglu_softcap", inner=2048),
    "sorted rows": lambda: split_layer(are_sorted=True),
    "ungated layer": lambda: layer(inner=1000, gated=False, activation="gelu"),
    "odd layer": lambda: layer(inner=1100),
    "one token in fp32": lambda: layer(tokens=1, dtype=FP32, trained=False),
    "fp16 layer": lambda: layer(inner=2048, dtype=torch.float16),
    "fp16, a small step": lambda: layer(tokens=100, dtype=torch.float16),
    "fp32 layer": lambda: layer(dtype=FP32),
    "fp64 layer": lambda: layer(dtype=torch.float64),
    "fp64 results": lambda: product(torch.float64),
    "bias": product,
    "layer with biases": lambda: layer(inner=2048, up_bias=meta(E, 4096, trained=True), down_bias=meta(E, H)),
    "biased loss": lambda: head(moe_ops.linear_cross_entropy, linear_bias=meta(V), softcap=30.0),
    "smoothed loss": lambda: head(moe_ops.linear_cross_entropy, weight=meta(V, dtype=FP32), label_smoothing=0.1),
    "biased log-probabilities": lambda: head(moe_ops.token_logprobs, linear_bias=meta(V), softcap=30.0),
    "fp32 loss": lambda: head(moe_ops.linear_cross_entropy, FP32),
    "row scales, fp32 results": lambda: scaled(*ROW, out_dtype=FP32),
    "block scales, fp32 results": lambda: scaled(*BLOCK, out_dtype=FP32),
    "layer, tensor recipe": lambda: layer(fp8="tensor"),
    "layer, row recipe": lambda: layer(fp8="row", master=FP32),
    "layer, block recipe": lambda: layer(fp8="block"),
    "layer, block recipe, with adapters": lambda: layer(inner=2048, fp8="block", **adapters(2048, 16)),
    "interleaved layer, block recipe": lambda: layer(inner=4096, fp8="block", activation="swiglu_oss"),
    "fp8 weight gradient": lambda: backward(
        moe_ops.grouped_mm(meta(4 * T, H), meta(E, H, 2 * H, trained=True), ints(E), fp8="row")
    ),
    "fp8, one token": lambda: layer(tokens=1, fp8="row", trained=False),
}
for cases in (exchange_cases, head_cases, lora_cases, quant_cases, router_cases):
    QUICK |= cases.QUICK
    OTHERS |= cases.OTHERS
# What a kernel's PTX shows of how it multiplies and loads.
FEATURES = ("wgmma", "tcgen05", "cp.async.bulk.tensor", "e4m3.e4m3")


def _parts_of(launch):
    parts = {}
    for name, example in launch.examples.items():
        map_parts(parts.setdefault, name, example)
    return parts


def identity_of(launch):
    """All that Triton compiles into a launch's binary."""
    parts = [
        (part.dtype, part.data_ptr()) if isinstance(part, Pointer) else part for part in _parts_of(launch).values()
    ]
    return name_of(launch), launch.config.warps, launch.config.stages, repr(parts)


def variant_of(launch):
    """What decides a kernel's instructions and its shared memory: its tiles, its way of summing, and its dtypes."""
    parts = _parts_of(launch)
    deciding = ("BM", "BN", "BK", "PRECISION", "WIDEN", "DECODE", "DECODES", "ADDS", "BLOCKWISE", "SUMMING")
    settings = [part for name, part in parts.items() if name.endswith(deciding)]
    dtypes = frozenset(part.dtype for part in parts.values() if isinstance(part, Pointer)) - {torch.int32, torch.int64}
    return name_of(launch), launch.config.warps, launch.config.stages, dtypes, *settings


def races(binary):
    """Whether a loop goes on while Hopper's tensor cores still read an operand from registers: see `tiles.finished`."""
    code = binary.asm.get("ttgir", "")
    products = re.findall(r"(%\S+) = ttng.warp_group_dot [^\n]*isAsync = true[^\n]*: tensor<", code)
    return not set(products) <= set(re.findall(r"warp_group_dot_wait (%\w+)[^\n]*pendings = 0", code))


def arrives_early(binary):
    """Whether a thread may arrive for its warpgroup without a barrier before it: see `releases.arrive`."""
    steps = re.findall(
        r"bar(?:rier)?\.\S*sync|\smbarrier\.arrive\.shared|wgmma\.wait|[ls][dt]\.shared", binary.asm["ptx"]
    )
    return any("arrive" in step and "bar" not in before for before, step in itertools.pairwise(steps))


def translate_gluon():
    distinct = {}
    for case in (QUICK | OTHERS).values():
        with planning(CARDS[90]) as launches:
            case()
        distinct |= {identity_of(launch): launch for launch in launches if launch.kernel.is_gluon()}
    for launch in distinct.values():
        translate_for(CARDS[90], launch)
        schedule = launch.examples["S"]
        print(name_of(launch), *[field for field in ("FP8", "RANK") if getattr(schedule, field)])
    return 0


def main(arguments):
    if "--front-end" in arguments:
        return translate_gluon()
    quick = "--quick" in arguments
    if quick:
        skip_optimising()
    failures, binaries = 0, {}
    for capability in [int(word) for word in arguments if word.isdigit()] or CARDS:
        card, seen = CARDS[capability], set()
        for title, case in (QUICK if quick else QUICK | OTHERS).items():
            with planning(card, tunes=not quick and "--defaults" not in arguments) as launches:
                unplanned = case()
            launches += [unplanned] if isinstance(unplanned, Launch) else []
            assert launches, title
            for launch in launches:
                if quick and variant_of(launch) in seen:
                    continue
                key, is_further = (capability // 10, identity_of(launch)), name_of(launch) in {each[0] for each in seen}
                seen.add(variant_of(launch))
                if not (quick and is_further and key in binaries):
                    binaries[key] = compile_for(card, launch)
                binary = binaries[key]
                fits = binary.metadata.shared <= card.shared_memory
                verdict = (
                    "RACES"
                    if races(binary) or (launch.kernel.is_gluon() and arrives_early(binary))
                    else "fits"
                    if fits
                    else "TOO LARGE"
                )
                failures += verdict != "fits"
                print(
                    f"sm_{capability} {verdict}: {title}: {name_of(launch)}:",
                    f"{launch.config.stages} stages, {binary.metadata.shared} bytes",
                    *(word for word in FEATURES if word in binary.asm["ptx"]),
                    *["reassembled"] * (binary.kernel != binary.asm["cubin"]),
                    flush=True,
                )
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) > 0)
