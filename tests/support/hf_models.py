"""Small random transformers models, and what the tests of them share."""

import contextlib
import copy
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from moe_ops import _functions
from moe_ops.integrations.transformers import fuse_loss, register
from moe_ops.integrations.transformers._loss import head

from .compare import assert_near

VOCABULARY = 61
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    # Large enough for the activations to bend and the logits to reach their cap.
    "initializer_range": 0.3,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 24, "n_group": 1, "topk_group": 1}
# Each family's settings, and the activation that `experts` fuses for it.
FAMILIES = {
    "mixtral": ({"num_local_experts": 4, "output_router_logits": True}, "swiglu"),
    "qwen3_moe": ({"num_experts": 4, "moe_intermediate_size": 24}, "swiglu"),
    "olmoe": ({"num_experts": 4}, "swiglu"),
    "deepseek_v3": (
        {**ROUTED, "first_k_dense_replace": 0, "kv_lora_rank": 8, "q_lora_rank": 8}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
        "swiglu",
    ),
    "gpt_oss": ({"num_local_experts": 4, "head_dim": 16, "max_position_embeddings": 131072}, "swiglu_oss"),
    "gemma4_text": (
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
        | {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
        | {"layer_types": ["full_attention"]},
        "geglu_tanh",
    ),
    "granitemoe": ({"num_local_experts": 4, "logits_scaling": 6.0, "tie_word_embeddings": True}, "swiglu"),
    "nemotron_h": (
        {**ROUTED, "layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 24, "head_dim": 16},
        "relu2",
    ),
}


def stock_model(family="qwen3_moe", device="cpu", **settings):
    own = FAMILIES[family][0] if family in FAMILIES else {}
    config = transformers.AutoConfig.for_model(family, **COMMON | own | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_()
    return model.to(device).train()


def save_gpt_oss(folder):
    """A small gpt-oss, saved as OpenAI's are."""
    model = stock_model("gpt_oss", intermediate_size=64)
    state = {name: each.clone() for name, each in model.state_dict().items()}
    for name in [name for name in state if name.endswith("_proj")]:
        w = _functions.quantize_weight(state.pop(name).mT.contiguous(), "mxfp4")
        state[f"{name}_blocks"], state[f"{name}_scales"] = w.data.unflatten(2, (-1, 16)), w.scale
    model.config.quantization_config = MXFP4
    model.config.save_pretrained(folder)
    save_file(state, f"{folder}/model.safetensors", {"format": "pt"})


def llama4():
    text = COMMON | {"intermediate_size_mlp": 24, "num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16}
    vision = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "vision_output_dim": 8}
    vision |= {"projector_input_dim": 8, "projector_output_dim": 8}
    config = transformers.Llama4Config(text_config=text, vision_config=vision, image_token_index=1)
    return transformers.Llama4ForConditionalGeneration(config).train()


def on_our_experts(stock):
    register()
    model = copy.deepcopy(stock)
    model.set_experts_implementation("moe_ops")
    return model


def fused_pair(*args, **settings):
    """A model with its loss fused, and its stock twin."""
    stock = stock_model(*args, **settings)
    return fuse_loss(copy.deepcopy(stock)), stock


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "has_gate"))


def batch(device="cpu", rows=2):
    tokens = torch.randint(2, VOCABULARY, (rows, 7), device=device)
    labels = tokens.clone()
    labels[0, :3] = -100
    return {"input_ids": tokens, "labels": labels}


def step(model, inputs, call=None):
    """The output, and the gradients in the order of the parameters."""
    model.zero_grad()
    output = (model if call is None else call)(**inputs)
    output.loss.backward()
    return output, [parameter.grad for parameter in model.parameters()]


def assert_same_step(model, stock, inputs, call=None, tolerance=2e-4):
    (output, gradients), (expected, wanted) = step(model, inputs, call), step(stock, inputs)
    assert_near(output.loss, expected.loss, tolerance, "loss")
    for (name, _), ours, theirs in zip(stock.named_parameters(), gradients, wanted, strict=True):
        assert (ours is None) == (theirs is None), name
        if theirs is not None:
            assert_near(ours, theirs, tolerance, name)
    return output


def assert_fused_step(model, stock, inputs=None, call=None, tolerance=2e-4):
    output = assert_same_step(model, stock, inputs or batch(), call, tolerance)
    assert output.logits.shape[-1] == 0
    return output


@contextlib.contextmanager
def recorded_calls():
    """Lists what eager code ran: a fused activation's name, "general" for the other path, and "loss"."""
    calls = []

    def recording(module, name, label):
        function = getattr(module, name)

        def recorded(*args, **kwargs):
            calls.append(label or kwargs["activation"])
            return function(*args, **kwargs)

        return mock.patch.object(module, name, recorded)

    with (
        recording(_functions, "experts", None),
        recording(_functions, "route", "general"),
        recording(head, "linear_cross_entropy", "loss"),
    ):
        yield calls
