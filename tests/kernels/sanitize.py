"""Small cases for NVIDIA's memory checker: bad values that must cause no stray access, at odd and aligned sizes.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m tests.kernels.sanitize [case ...]

Without the variable, a stray access lands in the caching allocator's pool and goes unseen. A first run without the
sanitizer fills Triton's cache sooner. `tests/kernels/test_bounds.py` runs the same cases in Triton's interpreter.
"""

import sys
from unittest import mock

import torch

import moe_ops

from ..support.launches import pretending_card

E, ROWS = 3, 100
# Widths that TMA can address, and widths that leave only pointers.
WIDTHS = {"tma": (48, 80), "pointers": (9, 13)}
# Offsets that fall, that pass the end, and that reach both ends of int32.
OFFSETS = [[ROWS, 3, ROWS - 1], [40, ROWS + 1, ROWS + 500], [2**31 - 1, -(2**31), 40]]
# Sizes and orders for `sort_chunks`.
CHUNKS = [
    ([70, 70, 70], [2, 0, 1]),
    ([-40, 90, 20], [2, 0, 1]),
    ([20, 70, 10], [1, 1, 1]),
    ([2**31 - 1, 2**31 - 1, 5], [-1, 3, 1]),
]


def data(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16).requires_grad_()


def ints(device, values):
    return torch.tensor(values, device=device, dtype=torch.int32)


def both_directions(result):
    result.backward(torch.randn_like(result))


def products(device, depth, cols, recipes=(None, None, None)):
    x, w, bias = data(device, ROWS, depth), data(device, E, depth, cols), data(device, E, cols)
    for ends, recipe in zip(OFFSETS, recipes, strict=True):
        both_directions(moe_ops.grouped_mm(x, w, ints(device, ends), bias, fp8=recipe))
    out = torch.zeros(E, depth, cols, device=device)
    moe_ops.grouped_mm_wgrad_(out, x, data(device, ROWS, cols), ints(device, OFFSETS[0]))


def fp8_products(device, depth, cols):
    products(device, depth, cols, ("block", "row", "tensor"))


def large_block_products(device):
    """A tile for every SM, which on Hopper selects the Gluon kernel. The last tile lacks its second scale block."""
    cols = 256 * torch.cuda.get_device_properties(device).multi_processor_count + 8
    xq, x_scale = moe_ops.quantize(data(device, ROWS, 144), (1, 128))
    wq, w_scale = moe_ops.quantize(data(device, E, cols, 144).mT, (128, 128))
    for ends in (*OFFSETS, [0, 7, 90]):
        moe_ops.scaled_grouped_mm(xq, wq, x_scale, w_scale, ints(device, ends), data(device, E, cols))


def bad_maps(device, tokens):
    """Pairs of maps that are not each other's inverse, and pass their range by a little or by a lot."""
    for low, high in ((-20, ROWS + 20), (ROWS - 1, ROWS + 1), (-(2**31), 2**31 - 1)):
        maps = [torch.randint(low, high, shape, device=device, dtype=torch.int32) for shape in ((tokens, 2), (ROWS,))]
        maps[0][0, 0] = maps[1][0] = ROWS
        yield maps


def moves(device, width, _):
    tokens = ROWS // 2
    x, rows, probs = data(device, tokens, width), data(device, ROWS, width), data(device, tokens, 2)
    for maps in bad_maps(device, tokens):
        both_directions(moe_ops.permute(x, maps))
        both_directions(moe_ops.permute_probs(probs, maps))
        both_directions(moe_ops.unpermute(rows, maps, probs))
    for sizes, order in CHUNKS:
        both_directions(moe_ops.sort_chunks(rows, ints(device, sizes), ints(device, order)))


def routing(device, *_):
    ids = torch.randint(-2, E + 2, (ROWS, 2), device=device)
    ids[0, 0], ids[1, 1] = 2**40, -(2**40)
    for capacity in (None, 7):
        moe_ops.route(ids, E, align=8, capacity=capacity)
    for num_rows in (5, 2 * ROWS * E):
        moe_ops.route_mask(torch.ones(ROWS, E, dtype=torch.bool, device=device), num_rows, align=8)


def layers(device, width, inner, fp8=None):
    tokens = ROWS // 2
    x, probs = data(device, tokens, width), data(device, tokens, 2)
    w_up, w_down = data(device, E, 2 * inner, width), data(device, E, width, inner)
    up_bias, down_bias = data(device, E, 2 * inner), data(device, E, width)
    ids = torch.randint(-2, E + 2, (tokens, 2), device=device)
    both_directions(moe_ops.experts(x, ids, probs, w_up, w_down, up_bias=up_bias, down_bias=down_bias, fp8=fp8))
    # The graph passes give the fused layer whatever routing the caller made.
    for maps, ends in zip(bad_maps(device, tokens), OFFSETS, strict=True):
        layer = (x, *maps, ints(device, ends), probs, w_up, w_down, up_bias, down_bias)
        both_directions(torch.ops.moe._routed_experts(*layer, "swiglu", 1.702, 7.0, False, fp8))


def wide_layers(device, width, inner):
    """Wide enough that tokens are permuted first, and the activation's gradient joins its product."""
    layers(device, width, inner + 1024)


def fp8_layers(device, width, inner):
    layers(device, width, inner, "block")


def few_tokens(device, width, inner):
    x, probs, ids = data(device, 7, width), data(device, 7, 3), torch.randint(-2, E + 2, (7, 3), device=device)
    ids[0, 0], ids[1, 1] = 2**40, -(2**40)
    with torch.no_grad():
        moe_ops.experts(x, ids, probs, data(device, E, 2 * inner, width), data(device, E, width, inner))


def quantized_layers(device, width, inner):
    """With an adapter: a few tokens, each height of a decoding tile, and the scratch buffer."""
    format = "int8" if width % 2 else "mxfp4"
    weights = [
        moe_ops.quantize_weight(data(device, E, *shape), format) for shape in ((2 * inner, width), (width, inner))
    ]
    lora = moe_ops.LoRA(data(device, E, 3, width), data(device, E, 2 * inner, 3))
    for tokens in (3, 12, 90, 400):
        x, probs = data(device, tokens, width), data(device, tokens, 2)
        with torch.set_grad_enabled(tokens > 3):
            y = moe_ops.experts(x, torch.randint(-2, E + 2, (tokens, 2), device=device), probs, *weights, up_lora=lora)
        if y.requires_grad:
            both_directions(y)


def warp_specialized_layers(device):
    """With tiles enough for a card of three SMs, which on Hopper selects the Gluon kernels."""
    with pretending_card(device, sms=3):
        layers(device, 248, 232)
        products(device, 248, 232)
        quantized_layers(device, 224, 224)


def clusters(device):
    """The same kernels in clusters, which larger groups select."""
    with pretending_card(device, sms=2), mock.patch("moe_ops._kernels.hopper.rules._TWIN_ROWS", 0):
        layers(device, 248, 232)
        products(device, 248, 232)
        x, w, labels = data(device, 2200, 248), data(device, 712, 248), torch.randint(712, (2200,), device=device)
        labels[-300:], labels[0] = -100, 2**32
        moe_ops.linear_cross_entropy(x, w, labels, skip_ignored=True).backward()


def repeats(device, count=1000):
    """Steps with changing routing must equal their first results, although the sanitizer changes all timing."""
    inputs = data(device, 400, 256), data(device, 400, 2), data(device, E, 512, 256), data(device, E, 256, 256)
    routings = [(torch.rand(400, 2, device=device) ** power * (E + 0.2)).long() for power in (1, 1, 2, 4, 16)]
    firsts = {}
    with pretending_card(device, sms=4):
        for turn in torch.randint(len(routings), (count,)).tolist():
            y = moe_ops.experts(inputs[0], routings[turn], *inputs[1:])
            results = torch.cat([each.flatten() for each in (y, *torch.autograd.grad(y, inputs, inputs[0]))]).detach()
            assert torch.equal(results, firsts.setdefault(turn, results))


def losses(device, width, vocabulary):
    w, bias = data(device, vocabulary, width), data(device, vocabulary)
    for tokens in (17, ROWS):  # fewer and more than 2 * H, which take different schedules
        x, labels = data(device, tokens, width), torch.randint(vocabulary, (tokens,), device=device)
        labels[-6:] = torch.tensor([-100, -1, vocabulary, vocabulary + 63, 2**32, -(2**40)])
        loss = moe_ops.linear_cross_entropy(x, w, labels, linear_bias=bias, weight=torch.rand_like(bias))
        assert loss.isnan()
        loss.backward()
    stats = moe_ops.token_logprobs(x, w, labels, linear_bias=bias)
    assert stats.logprob[-5:].isnan().all()
    both_directions(stats.logprob + stats.entropy)


CASES = {"routing": (routing, ())} | {
    f"{case.__name__}-{name}": (case, widths)
    for case in (moves, products, layers, wide_layers, few_tokens, quantized_layers, losses, fp8_products, fp8_layers)
    for name, widths in WIDTHS.items()
}
# The interpreter cannot run these kernels.
GPU_CASES = {case.__name__: (case, ()) for case in (large_block_products, warp_specialized_layers, clusters, repeats)}

if __name__ == "__main__":
    from moe_ops._runtime import plan

    plan.POOLED_BYTES = -1  # a stray access would land in a neighbour
    torch.manual_seed(0)
    cases = CASES | GPU_CASES
    for name in sys.argv[1:] or cases:
        case, widths = cases[name]
        case("cuda", *widths)
        torch.cuda.synchronize()
        print(name, "done", flush=True)
