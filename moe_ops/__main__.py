"""`python -m moe_ops`: the versions, the device, the path that each op takes, and a short self-check."""

import argparse
import functools
import importlib
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

import moe_ops

from ._kernels.architectures import architecture_of
from ._runtime import devices, report

T, k, E, H, I, V = 48, 2, 4, 32, 32, 64


class Sample(NamedTuple):
    """A call whose floating-point arguments can be given any dtype and device."""

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]
    fp8: bool = False


def _round_trip(x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
    routing = moe_ops.route(ids, E, align=8)
    return moe_ops.unpermute(moe_ops.permute(x, routing), routing, probs)


def _adapted(x: Tensor, w: Tensor, offsets: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return moe_ops.grouped_mm(x, w, offsets, lora=moe_ops.LoRA(a, b))


def _samples() -> dict[str, Sample]:
    x, ids, probs, labels = torch.randn(T, H), torch.randint(E, (T, k)), torch.rand(T, k), torch.randint(V, (T,))
    w_up, w_down, head = (torch.randn(shape) / H**0.5 for shape in ((E, 2 * I, H), (E, H, I), (V, H)))
    product = (x, w_down, torch.tensor([7, 7, 30, T - 2]))
    return {
        "route, permute, unpermute": Sample(_round_trip, (x, ids, probs)),
        "sort_chunks": Sample(moe_ops.sort_chunks, (x, torch.tensor([5, 0, 40]), torch.tensor([2, 0, 1]))),
        "grouped_mm": Sample(moe_ops.grouped_mm, product),
        "experts": Sample(moe_ops.experts, (x, ids, probs, w_up, w_down)),
        "LoRA": Sample(_adapted, (*product, torch.randn(E, 4, H) / H**0.5, torch.randn(E, I, 4))),
        "top_k": Sample(lambda logits: moe_ops.top_k(logits, k)[1], (torch.randn(T, E),)),
        "linear_cross_entropy": Sample(moe_ops.linear_cross_entropy, (x, head, labels)),
        "token_logprobs": Sample(lambda *head: moe_ops.token_logprobs(*head).logprob, (x, head, labels)),
        "linear_divergence": Sample(lambda x, w: moe_ops.linear_divergence(x, w, x.detach(), w.flip(0)), (x, head)),
        "quantize, scaled_grouped_mm": Sample(functools.partial(moe_ops.grouped_mm, fp8="row"), product, fp8=True),
    }


def _warp_specialized_samples(sms: int) -> dict[str, Sample]:
    """Each product has a tile for every SM, and its groups the rows that the warp-specialised kernels ask for."""
    tokens, width, experts = 80 * sms, 256, sms // 2
    x, ids, probs = torch.randn(tokens, width), torch.randint(experts, (tokens, k)), torch.rand(tokens, k)
    w_up, w_down = (torch.randn(experts, rows, width) / width**0.5 for rows in (2 * width, width))
    packed = [moe_ops.quantize_weight(w, format) for w, format in ((w_up, "mxfp4"), (w_down, "fp8"))]
    product = x, w_up[: sms // 4].mT, 320 * torch.arange(1, sms // 4 + 1)
    by_rows = x, w_up.mT, 160 * torch.arange(1, experts + 1)
    head = x[:384], w_up.flatten(0, 1), torch.randint(2 * width * experts, (384,))

    def quantized(x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        return moe_ops.experts(x, ids, probs, packed[0].to(x.device), packed[1].to(x.device))

    return {
        "experts, large": Sample(moe_ops.experts, (x, ids, probs, w_up, w_down)),
        "quantised experts, large": Sample(quantized, (x, ids, probs)),
        "the loss, large": Sample(functools.partial(moe_ops.linear_cross_entropy, skip_ignored=True), head),
        "fp8 rows, large": Sample(functools.partial(moe_ops.grouped_mm, fp8="row"), by_rows, fp8=True),
        "fp8 blocks, large": Sample(functools.partial(moe_ops.grouped_mm, fp8="block"), product, fp8=True),
    }


def _results(sample: Sample, device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    """The result and the gradients, for arguments that every dtype holds exactly."""
    arguments = [
        argument.bfloat16().to(device, dtype).requires_grad_() if argument.is_floating_point() else argument.to(device)
        for argument in sample.arguments
    ]
    result = sample.function(*arguments)
    gradients = torch.autograd.grad(result.float().square().sum(), [each for each in arguments if each.requires_grad])
    return (tensor.detach().cpu().double() for tensor in (result, *gradients))


def _self_check(sample: Sample, device: torch.device) -> tuple[bool, str]:
    """Compare the device with plain PyTorch on the CPU."""
    try:
        ours = list(_results(sample, device, torch.bfloat16 if device.type == "cuda" else torch.float32))
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            expected = list(_results(sample, torch.device("cpu"), torch.float32 if sample.fp8 else torch.float64))
    except Exception as error:  # the other ops still get their line
        return False, f"FAILED: {type(error).__name__}: {error}"
    worst = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, expected, strict=True)]).max())
    passed = worst <= (0.1 if sample.fp8 else 0.02)
    return passed, f"{'ok' if passed else 'FAILED'} (relative error {worst:.0e})"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m moe_ops", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(arguments).device
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        parser.error(f"PyTorch sees {torch.cuda.device_count()} CUDA devices, so {device} is not one")
    path = devices.path_for(device)
    triton = importlib.import_module("triton").__version__ if devices.has_triton() else "not installed"
    print(f"moe_ops {moe_ops.__version__}, torch {torch.__version__}, Triton {triton}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"device: {device}" + (f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""))
    print(f"path: {'Triton' if path.triton else 'plain PyTorch'}, because {path.reason}")
    torch.manual_seed(0)
    samples = _samples()
    if path.triton and architecture_of(card := devices.card_of(device)).rules:
        state = f"off, so slower ones run, because {card.no_gluon}" if card.no_gluon else "on"
        print(f"warp-specialised kernels: {state}")
        samples |= {} if card.no_gluon else _warp_specialized_samples(card.sms)
    print()

    failures = 0
    for name, sample in samples.items():
        with report.listening() as heard:
            passed, verdict = _self_check(sample, device)
        failures += not passed
        in_gluon = any("-> hopper_" in each for each in heard.choices)
        print(f"{name:30}{'Gluon' if in_gluon else 'Triton' if path.triton else 'plain':8}{verdict}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
