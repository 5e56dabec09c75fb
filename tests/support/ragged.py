"""Batches with padding, and models for them."""

import contextlib
import copy

import torch

from moe_ops.integrations.transformers import optimize

from .compare import assert_near
from .hf_models import ROUTED, VOCABULARY, stock_model

# Each family's settings. Every token goes to all experts, so that no near tie can tip in 16 bits.
_ALL = {"num_experts_per_tok": 4, "num_key_value_heads": 1}
FAMILIES = {
    "qwen3_moe": _ALL,
    "mixtral": _ALL,
    "olmoe": _ALL,
    "granitemoe": _ALL | {"embedding_multiplier": 2.0, "attention_multiplier": 0.3},
    "granitemoeshared": _ALL | {"num_local_experts": 4, "shared_intermediate_size": 16},
    "deepseek_v3": {"num_experts_per_tok": 4, "v_head_dim": 8},
    "qwen2_moe": _ALL
    | {"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 16, "qkv_bias": False},
    "glm4_moe": _ALL | ROUTED | {"head_dim": 16},
    "dots1": _ALL | ROUTED | {"n_shared_experts": 1, "sliding_window": None},
    "ernie4_5_moe": _ALL | {"moe_num_experts": 4, "moe_k": 4, "moe_intermediate_size": 24},
    "hunyuan_v1_moe": _ALL | {"num_experts": 4, "moe_topk": 4, "head_dim": 16},
    "minimax_m2": _ALL | {"num_local_experts": 4, "head_dim": 16},
}
MASKS = {
    "right": ["111111111", "111110000", "110000000"],
    "left": ["111111111", "000011111", "000000011"],
    "both, a hole and an empty row": ["001111100", "111001110", "000000000"],
}


def model_pair(family="qwen3_moe", device="cpu", adapt=None, dtype=torch.float32, options=None, **settings):
    """An optimised model in this dtype, its stock twin in fp32, and the report."""
    stock = stock_model(family, device, **{"num_hidden_layers": 2} | FAMILIES[family] | settings)
    for name, parameter in stock.named_parameters():
        if parameter.ndim > 1 and not parameter.any():
            parameter.data.normal_(0, 0.3)
        parameter.data = parameter.data.to(dtype).float()
        assert parameter.isfinite().all(), name
    model = copy.deepcopy(stock).to(dtype)
    report = optimize(model, **options or {})
    return (model, stock, report) if adapt is None else (adapt(model), adapt(stock), report)


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    targets = dict(target_modules=["q_proj", "o_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=2, init_lora_weights=False, **targets | options))


def ragged(rows=MASKS["right"], device="cpu"):
    """All real tokens have a label, but for those after a hole, and on a GPU those after left padding."""
    mask = torch.tensor([[int(each) for each in row] for row in rows], device=device)
    tokens = torch.randint(2, VOCABULARY, mask.shape, device=device)
    follows_hole = (mask.cumsum(1) > (device == "cpu")) & (mask.roll(1, 1) == 0)
    return dict(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill((mask == 0) | follows_hole, -100))


@contextlib.contextmanager
def tokens_seen(monkeypatch):
    """How many tokens each call of our experts has."""
    from moe_ops import _functions

    counts, experts = [], _functions.experts
    with monkeypatch.context() as patch:
        patch.setattr(
            _functions, "experts", lambda x, *args, **kwargs: counts.append(len(x)) or experts(x, *args, **kwargs)
        )
        yield counts


def assert_same_gradients(model, stock, tolerance):
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_near(ours.grad.float(), theirs.grad, tolerance, name)
