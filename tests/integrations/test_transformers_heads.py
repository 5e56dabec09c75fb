"""`fuse_loss` on heads that are more than one `nn.Linear` at the top of a model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

transformers = pytest.importorskip("transformers")

from moe_ops.integrations.transformers import fuse_loss, unfuse_loss  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import (  # noqa: E402
    VOCABULARY,
    assert_fused_step,
    assert_same_step,
    batch,
    llama4,
    on_our_experts,
    stock_model,
)

pytestmark = [pytest.mark.usefixtures("plain"), pytest.mark.filterwarnings("error:.*fuse_loss")]


def with_lora(model, name="default", **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(len(name))
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, lora_alpha=5, **options)
    if name == "default":
        return peft.get_peft_model(model, config)
    model.add_adapter(name, config)
    model.base_model.set_adapter(["default", name])
    return model


@pytest.mark.parametrize("fuse_first", [True, False])
def test_lora(fuse_first):
    stock = stock_model("phi")  # its head has a bias
    model = copy.deepcopy(stock)
    model = with_lora(fuse_loss(model), r=3) if fuse_first else fuse_loss(with_lora(model, r=3))
    stock = with_lora(stock, r=3).double()
    if fuse_first:
        assert_fused_step(model, stock, call=torch.compile(model, backend="aot_eager", fullgraph=True))
        return
    assert_fused_step(with_lora(model, "second", r=2), with_lora(stock.float(), "second", r=2).double())
    inputs = batch()
    with model.disable_adapter(), stock.disable_adapter():
        assert_near(model(**inputs).loss, stock(**inputs).loss, 1e-5)
    expected = stock(**inputs)
    model.merge_adapter()
    output = model(**inputs)
    assert output.logits.shape[-1] == 0
    assert_near(output.loss, expected.loss, 1e-5)
    assert_near(unfuse_loss(model)(**inputs).logits, expected.logits, 1e-5)


def test_lora_with_dropout_draws_the_same_mask():
    stock, inputs, losses = with_lora(stock_model("llama"), lora_dropout=0.5), batch(), []
    for model in (fuse_loss(copy.deepcopy(stock)), stock):
        torch.manual_seed(2)
        losses.append(model(**inputs).loss)
    assert_near(*losses, 1e-5)


def test_an_update_too_small_for_a_bf16_weight_reaches_the_loss():
    model, inputs = fuse_loss(with_lora(stock_model("llama").bfloat16())), batch()
    head, seen = model.get_output_embeddings(), []
    nn.init.constant_(head.base_layer.weight, 1.5)
    head.lora_B["default"].weight.data *= 0.01
    delta = head.get_delta_weight("default").detach()
    assert torch.equal((head.base_layer.weight + delta).bfloat16(), head.base_layer.weight)
    head.register_forward_pre_hook(lambda module, args: seen.append(args[0][:, :-1].double()))
    loss = model(**inputs).loss
    expected = F.cross_entropy((seen[0] @ delta.double().T).flatten(0, 1), inputs["labels"][:, 1:].flatten())
    even = torch.tensor(VOCABULARY).double().log()
    assert_near(loss - even, expected - even, 5e-2)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_adapters_are_refused(options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(stock_model("phi"), peft.LoraConfig(target_modules=["lm_head"], **options))
    with pytest.raises(ValueError, match="LoRA has a bias or is a variant"):
        fuse_loss(model)


class Padded(transformers.PhiForCausalLM):
    def forward(self, input_ids, labels):
        logits = self.lm_head(self.model(input_ids)[0])[..., : self.config.unpadded] / 2
        loss = self.loss_function(logits, labels, vocab_size=self.config.unpadded)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def test_a_padded_vocabulary_is_cut_off():
    stock = stock_model("phi", vocab_size=80, unpadded=VOCABULARY)
    stock.__class__ = Padded
    model = fuse_loss(copy.deepcopy(stock))
    assert_fused_step(model, stock.double())
    assert not model.lm_head.weight.grad[VOCABULARY:].any()
    model.config.unpadded = stock.config.unpadded = 70
    assert_fused_step(model, stock)


class Fp32Linear(nn.Linear):
    scale = 1

    def forward(self, input):
        logits = F.linear(input.float(), self.weight.to(torch.float32))
        return logits if self.scale == 1 else logits * self.scale


@pytest.mark.parametrize("form", ["weight", "subclass", "forward"])
def test_an_fp32_head_on_a_bf16_model(form):
    def widened(model):
        head = model.lm_head
        if form == "weight":
            head.float().register_forward_pre_hook(lambda module, args: args[0].float())
        elif form == "subclass":
            head.__class__ = Fp32Linear
        else:
            head.forward = lambda hidden: F.linear(hidden.float(), head.weight.float())
        return model

    stock, inputs = stock_model("llama").bfloat16(), batch()
    model, stock = fuse_loss(widened(copy.deepcopy(stock))), widened(stock)
    call = torch.compile(model, backend="eager", fullgraph=True) if form == "subclass" else None
    assert_near(assert_fused_step(model, stock, inputs, call, tolerance=2e-2).loss, stock(**inputs).loss, 1e-6)
    if form == "subclass":
        model.lm_head.scale = stock.lm_head.scale = 3
        with pytest.warns(UserWarning, match="does more than cast and multiply"):
            assert_same_step(model, stock, inputs, tolerance=2e-2)


def test_a_family_with_an_fp32_head():
    if not hasattr(transformers, "ErgoForCausalLM"):
        pytest.skip("this release of transformers has no such family")
    from transformers.models.ergo.modeling_ergo import ErgoLinearWithFP32Output

    stock, inputs = stock_model("llama"), batch()
    stock.lm_head = ErgoLinearWithFP32Output(32, VOCABULARY)
    with torch.autocast("cpu", torch.bfloat16):  # which that head turns off
        output, expected = fuse_loss(copy.deepcopy(stock))(**inputs), stock(**inputs)
    assert output.logits.shape[-1] == 0
    assert_near(output.loss, expected.loss, 1e-6)


def test_a_nested_head():
    stock, inputs = llama4(), batch()
    model = fuse_loss(copy.deepcopy(stock))
    assert_fused_step(model, stock)
    inputs["input_ids"][0, 0] = 1
    assert_fused_step(model, stock, inputs | {"pixel_values": torch.randn(1, 3, 8, 8)})


def test_peft_under_fullgraph():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(), config)
    model = fuse_loss(on_our_experts(stock))
    model.compile(backend="eager", fullgraph=True)
    assert_fused_step(model, stock)
