"""Fine-tuning and generating with the experts in host memory, on a card whose allocator is capped.

The resident twin is the same model with one layer's experts on the card, which all its layers share. They are far
larger than the card's cache, so that takes the time of a resident model, and fits under the same cap.
"""

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from .quantized import trainer, with_adapters
from .shapes import Row
from .timing import wall_ms

GIB = 2**30


class Model(NamedTuple):
    family: str
    settings: dict[str, Any]
    format: str
    attention: str
    # The sequences of a step, and the length of each.
    batch: tuple[int, int]
    cap_gib: float


MODELS = {
    # The configuration's defaults are gpt-oss-120b's. SDPA does not take its attention sinks.
    "gpt-oss-120b": Model("gpt_oss", {}, "mxfp4", "flex_attention", (4, 2048), 24),
    "qwen3-30b": Model("qwen3_moe", dict(num_hidden_layers=48, head_dim=128), "nf4", "sdpa", (2, 2048), 16),
}


def load(model: Model, device: str) -> Any:
    """Through `load_packed`, with random tensors in the place of the files'. All layers have the same experts."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from moe_ops import quantize_weight
    from moe_ops.integrations.transformers import load_packed
    from moe_ops.integrations.transformers._checkpoints.files import Source, Stored
    from moe_ops.integrations.transformers._checkpoints.places import weights_of_experts
    from moe_ops.integrations.transformers._packed import parts_of, usual_storage

    config = AutoConfig.for_model(model.family, dtype=torch.bfloat16, **model.settings)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def random(shape: torch.Size) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(0.02)

    def dense(key: str, out: Tensor) -> None:
        out.copy_(random(out.shape).add_("norm" in key))

    @functools.cache
    def packed(shape: torch.Size) -> dict[str, Tensor]:
        return {end: each.cpu() for end, each in parts_of("", quantize_weight(random(shape), model.format)).items()}

    tensors = {
        key: Stored.written_by(functools.partial(dense, key), each.shape, torch.bfloat16)
        for key, each in skeleton.state_dict().items()
    }
    weights = weights_of_experts(skeleton)
    for key, (module, name) in weights.items():
        w = getattr(module, name)
        for end, part in packed((w.mT if module.is_transposed else w).shape).items():
            tensors[key + end] = Stored.written_by(functools.partial(Tensor.copy_, other=part), part.shape, part.dtype)
    storage = usual_storage(model.format, torch.bfloat16)._asdict()
    config.quantization_config = {"quant_method": "moe_ops", "weights": dict.fromkeys(weights, storage)}
    if device == "cuda":  # the dense experts that were rounded are no part of a real load
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Source, "tensors", return_value=contextlib.nullcontext(tensors)),
    ):
        config.save_pretrained(folder)
        return load_packed(folder, offload=True, device_map=device, attn_implementation=model.attention)


def _offloaded(model: Any) -> list[Any]:
    return [module for module in model.modules() if "host_layer" in vars(module)]


@contextlib.contextmanager
def _resident(model: Any) -> Iterator[None]:
    modules = _offloaded(model)
    modules[0].host_layer.streamer.release()
    torch.cuda.empty_cache()
    shared = {name: part.to(model.device) for name, part in modules[0].host_layer.parts.items()}
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.dict(vars(module), shared, host_layer=None))
        yield
    shared.clear()
    torch.cuda.empty_cache()


def _link_ms(layer: Any, device: torch.device) -> float:
    """The time in which a plain copy moves a GiB of the layer."""
    source = max(layer.parts.values(), key=lambda each: each.nbytes)
    copy = functools.partial(torch.empty_like(source, device=device).copy_, source, non_blocking=True)
    return min(wall_ms(copy, 2) for _ in range(2)) * GIB / source.nbytes


def _generate(model: Any, prompt: Tensor, count: int) -> Tensor:
    model.eval().set_attn_implementation("eager")  # FlexAttention would compile for the new shapes
    return model.generate(input_ids=prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, use_cache=True)


def measure(
    settings: Model, steps: int = 3, new_tokens: int = 16, device: str = "cuda", warm: Callable[[], None] = lambda: None
) -> Iterator[Row]:
    """AdamW on LoRA of every expert, with checkpointing. `warm` is called once nothing is left to compile."""
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, settings.cap_gib * GIB / torch.cuda.mem_get_info()[1]))
    model = with_adapters(load(settings, device))
    layers, train = [each.host_layer for each in _offloaded(model)], trainer(model, settings.batch)
    prompt = torch.randint(model.config.vocab_size, (1, 1), device=device)
    generate = functools.partial(_generate, model, prompt, new_tokens)

    def to_training() -> None:
        model.train().set_attn_implementation(settings.attention)

    first = float(train())
    with _resident(model):
        expected = generate()
    if not torch.equal(generate(), expected):
        raise AssertionError("offloaded experts generate other tokens than resident ones")
    to_training()
    train()
    warm()

    moved = layers[0].streamer.moved
    ms = statistics.median(wall_ms(train, 1) for _ in range(steps))
    moved_gib = (layers[0].streamer.moved - moved) / steps / GIB
    peaks = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
    token_ms = wall_ms(generate, 1) / new_tokens
    with _resident(model):
        link_ms, resident_token_ms = _link_ms(layers[0], model.device), wall_ms(generate, 1) / new_tokens
        to_training()
        last = float(train())
        resident_ms = statistics.median(wall_ms(train, 1) for _ in range(steps))
    if not last < first:
        raise AssertionError(f"the loss on one batch went from {first} to {last}")

    host_gib = sum(each.nbytes for each in layers) / GIB
    described: Row = {"model": settings.family, "format": settings.format, "layers": len(layers)}
    yield {"table": "Offloaded experts, a training step"} | described | {
        "tokens": settings.batch[0] * settings.batch[1],
        "host GiB": host_gib,
        "cap GiB": settings.cap_gib,
        "peak GiB": peaks[0],
        "reserved GiB": peaks[1],
        "moved GiB": moved_gib,
        "transfers ms": moved_gib * link_ms,
        "resident ms": resident_ms,
        "ms": ms,
        "over the larger": ms / max(resident_ms, moved_gib * link_ms),
    }  # fmt: skip
    transfers_ms = link_ms * host_gib * model.config.num_experts_per_tok / _offloaded(model)[0].num_experts
    yield {"table": "Offloaded experts, a token of generate"} | described | {
        "transfers ms": transfers_ms,
        "resident ms": resident_token_ms,
        "ms": token_ms,
        "over the sum": token_ms / (transfers_ms + resident_token_ms),
    }  # fmt: skip


JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    f"offload/{name}": functools.partial(measure, model) for name, model in MODELS.items()
}
