"""Rank-16 adapters on both projections: the layer against itself frozen, and a model under PEFT against stock."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_ops

from .shapes import LAYERS, Row, check, choices, randn, weights
from .timing import Work, compare_ms, kernel_ms, peak_mib

RANK, SCALE, MODEL_LAYERS, VOCABULARY = 16, 2.0, 4, 1024
# Relative. In bf16 a few tokens with near-tied scores go to other experts, which the gradients show unless the choices
# are pinned. Four layers of bf16 round more than one does.
LOSS_TOLERANCE, GRADIENT_TOLERANCE, PINNED_TOLERANCE = 2e-3, 0.25, 0.08


def _factors(w: Tensor) -> list[Tensor]:
    """In fp32 and in PEFT's layout, with an update as large as the weight, so that the check sees it."""
    experts, cols, depth = w.shape
    a = torch.randn(experts, RANK, depth, device=w.device) * depth**-0.5
    b = torch.randn(cols, RANK, experts, device=w.device) * RANK**-0.5 / SCALE
    return [a.requires_grad_(), b.permute(2, 0, 1).requires_grad_()]


def _merged_layer(x: Tensor, ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """In PyTorch's own ops."""
    experts, order = ids.flatten().sort(stable=True)
    ends = torch.bincount(experts, minlength=len(w_up)).cumsum(0).int()
    tokens = order // ids.shape[1]
    gate, up = F.grouped_mm(x[tokens], w_up.mT, offs=ends).chunk(2, 1)
    rows = F.grouped_mm(F.silu(gate) * up, w_down.mT, offs=ends)
    return (rows[order.argsort()].view(*ids.shape, -1) * probs.unsqueeze(2)).sum(1).to(x.dtype)


def layer_step(tokens: int) -> Iterator[Row]:
    """Both steps make the gradients of the tokens and of the probabilities."""
    shape = LAYERS["qwen3-30b"]._replace(T=tokens)
    (ids, probs), (w_up, w_down) = choices(shape), weights(shape)
    x, probs, upstream = randn(tokens, shape.H).requires_grad_(), probs.requires_grad_(), randn(tokens, shape.H)
    up, down = _factors(w_up), _factors(w_down)

    def step(y: Tensor, *factors: Tensor) -> list[Tensor]:
        return [y.detach(), *torch.autograd.grad(y, (x, probs, *factors), upstream)]

    def frozen() -> list[Tensor]:
        return step(moe_ops.experts(x, ids, probs, w_up, w_down))

    def adapted() -> list[Tensor]:
        up_lora, down_lora = (moe_ops.LoRA(a, b, SCALE) for a, b in (up, down))
        return step(moe_ops.experts(x, ids, probs, w_up, w_down, up_lora=up_lora, down_lora=down_lora), *up, *down)

    merged = ((w + SCALE * b @ a).to(w.dtype) for w, (a, b) in ((w_up, up), (w_down, down)))
    check("the adapted layer", adapted(), step(_merged_layer(x, ids, probs, *merged), *up, *down))
    check("the frozen layer", frozen(), step(_merged_layer(x, ids, probs, w_up, w_down)))
    works: dict[str, Work] = {"frozen": frozen, "adapted": adapted}
    wall, inside = compare_ms(works), {name: kernel_ms(work) for name, work in works.items()}
    yield {
        "table": "LoRA, the layer's step",
        "tokens": tokens,
        "frozen ms": wall["frozen"],
        "adapted ms": wall["adapted"],
        "ratio": wall["adapted"] / wall["frozen"],
        "frozen, in kernels": inside["frozen"],
        "adapted, in kernels": inside["adapted"],
        "ratio in kernels": inside["adapted"] / inside["frozen"],
    }


def _adapted_model(sizes: Mapping[str, int], device: str) -> Any:
    import peft
    import transformers

    from moe_ops.integrations.transformers import register

    register()
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=MODEL_LAYERS, norm_topk_prob=True, use_cache=False)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = peft.LoraConfig(r=RANK, lora_alpha=int(SCALE * RANK), target_modules=attention, target_parameters=targets)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        model = peft.get_peft_model(model, lora).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    return model


@contextlib.contextmanager
def _same_choices(stock: Any, ours: Any) -> Iterator[None]:
    """A pass of `ours` takes the experts that the pass of `stock` before it chose."""
    chosen = collections.deque[Tensor]()

    def record(router: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        chosen.append(output[2])

    def replay(router: Any, inputs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, ids = output[0], chosen.popleft()
        return logits, logits.gather(1, ids).float().softmax(1).to(output[1].dtype), ids

    with contextlib.ExitStack() as hooks:
        for model, hook in ((stock, record), (ours, replay)):
            for layer in model.get_decoder().layers:
                hooks.enter_context(layer.mlp.gate.register_forward_hook(hook))
        yield


def _joined(gradients: list[Tensor]) -> list[Tensor]:
    return [torch.cat([each.flatten() for each in gradients])]


def _train(loss_of: Callable[[Tensor], Tensor], trained: list[Tensor], tokens: Tensor) -> list[Any]:
    """The loss, and the adapters' gradients."""
    loss = loss_of(tokens)
    loss.backward()
    gradients = [parameter.grad for parameter in trained]
    for parameter in trained:
        parameter.grad = None
    return [loss.detach(), *gradients]


def _trainer(model: Any, *, compiled: bool) -> Callable[[Tensor], list[Any]]:
    def loss_of(tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, labels=tokens).loss

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return functools.partial(
        _train, torch.compile(loss_of, fullgraph=True, dynamic=False) if compiled else loss_of, trained
    )


def model_step(counts: tuple[int, ...], *, compiled: bool = False) -> Iterator[Row]:
    """Qwen3-30B-A3B's layers with adapters on the attention and the experts, in sequences of 2,048 tokens.

    Stock is always eager. Ours differs from it in `experts_implementation` alone, or else by all of `optimize`. The
    vocabulary is small, so that the head does not count.
    """
    from moe_ops.integrations.transformers import optimize

    from .hf_model import FULL

    stock = _adapted_model(FULL | {"vocab_size": VOCABULARY}, "cuda")
    frozen = {id(parameter): parameter for parameter in stock.parameters() if not parameter.requires_grad}
    ours, optimized = (copy.deepcopy(stock, dict(frozen)) for _ in range(2))
    stock.set_experts_implementation("grouped_mm")
    ours.set_experts_implementation("moe_ops")
    optimize(optimized, loss=False)
    models = {"experts, compiled": ours} if compiled else {"experts": ours, "optimize": optimized}
    trainers = {"stock": _trainer(stock, compiled=False)}
    trainers |= {label: _trainer(model, compiled=compiled) for label, model in models.items()}
    timed = {}
    for count in counts:
        tokens = torch.randint(VOCABULARY, (max(count // 2048, 1), min(count, 2048)), device="cuda")
        works = {name: functools.partial(trainer, tokens) for name, trainer in trainers.items()}
        with _same_choices(stock, ours):
            expected, results = works["stock"](), _trainer(ours, compiled=False)(tokens)
        check("the loss and the adapters' gradients", results, expected, PINNED_TOLERANCE)
        for label in models:
            results = works[label]()
            check(f"{label}: the loss", results[:1], expected[:1], LOSS_TOLERANCE)
            check(f"{label}: the gradients", _joined(results[1:]), _joined(expected[1:]), GRADIENT_TOLERANCE)
        del results, expected
        timed[count] = works, compare_ms(works)
    for count, (works, wall) in timed.items():
        inside, peak = ({name: measure(work) for name, work in works.items()} for measure in (kernel_ms, peak_mib))
        for label in models:
            yield {
                "table": f"LoRA under PEFT, {MODEL_LAYERS} layers of Qwen3-30B-A3B",
                "tokens": count,
                "ours": label,
                "stock ms": wall["stock"],
                "ours ms": wall[label],
                "speed-up": wall["stock"] / wall[label],
                "stock, in kernels": inside["stock"],
                "ours, in kernels": inside[label],
                "speed-up in kernels": inside["stock"] / inside[label],
                "stock MiB": peak["stock"],
                "ours MiB": peak[label],
                "memory ratio": peak[label] / peak["stock"],
            }


JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    "lora-layer/2048": functools.partial(layer_step, 2048),
    "lora-layer/16384": functools.partial(layer_step, 16384),
    "lora-peft/eager": functools.partial(model_step, (2048, 8192)),
    "lora-peft/compiled": functools.partial(model_step, (2048,), compiled=True),
}
