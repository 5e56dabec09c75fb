"""Writes small checkpoints in publishers' layouts, each with the stock model that its dequantised weights make.

A quantiser here takes a matrix, and returns its tensors by what replaces "weight" in its name, and what they stand for.
"""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file

SIZES = dict(hidden_size=64, moe_intermediate_size=32, intermediate_size=32, initializer_range=0.15)
_MATRIX = re.compile(r"(proj|w[123]|wq_[ab]|wkv|wo_b|put_linear)\.weight$|experts\.(\w+_proj|w\d+_weight)$")


def tensors_in(folder):
    files = sorted(folder.glob("*model*.safetensors"))
    return {name: each.clone() for file in files for name, each in load_file(file).items()}


def write(folder, state, **settings):
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file({name: each.contiguous().clone() for name, each in state.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def rewrite(folder, change=lambda state: None, **settings):
    state = tensors_in(folder)
    change(state)
    write(folder, state, **settings)


def _quantized(state, name, quantize):
    """Replaces a matrix or a stack, and returns it dequantised."""
    dense = state.pop(name)
    results = [quantize(matrix) for matrix in (dense if dense.ndim == 3 else [dense])]
    join = torch.stack if dense.ndim == 3 else lambda parts: parts[0]
    for part in results[0][0]:
        own = name.removesuffix("weight") + part if name.endswith("weight") else name + part.removeprefix("weight")
        state[own] = join([tensors[part] for tensors, _ in results])
    return join([rounded for _, rounded in results]).to(dense.dtype)


def publish(model, folder, quantize, settings, others=None, change=lambda state: None):
    """In the layout of the family's dense checkpoints. `others` quantises the layers that are not experts."""
    model.save_pretrained(folder)
    state = tensors_in(folder)
    change(state)
    dense = dict(state)
    for name in filter(_MATRIX.search, dense):
        chosen = quantize if ".experts." in name or dense[name].ndim == 3 else others
        if chosen is not None:
            dense[name] = _quantized(state, name, chosen)
    write(folder, dense)
    stock = type(model).from_pretrained(folder, experts_implementation="eager")
    write(folder, state, quantization_config=settings)
    return stock


def linear_layers(model):
    """Views of each expert's each projection, as `[out, in]`, and of their biases."""
    for path, module in model.named_modules():
        for name, stack in module.named_parameters(recurse=False) if hasattr(module, "has_gate") else ():
            name, kind = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
            for expert, rows in enumerate(stack.data.mT if module.is_transposed and kind == "weight" else stack.data):
                if name != "gate_up_proj":
                    yield f"{path}.{expert}.{name}.{kind}", rows
                    continue
                gate, up = rows.chunk(2) if module.is_concatenated else (rows[0::2], rows[1::2])
                yield from ((f"{path}.{expert}.gate_proj.{kind}", gate), (f"{path}.{expert}.up_proj.{kind}", up))


def publish_linear(model, folder, quantize, settings):
    """With each expert's each projection as a linear layer, as quantisers write them whatever the family."""
    stock = copy.deepcopy(model).eval()
    stock.save_pretrained(folder, save_original_format=False)
    state = {name: each for name, each in tensors_in(folder).items() if not re.search(r"\.experts\.\w+$", name)}
    for name, view in linear_layers(stock):
        state[name] = view.clone()
        if name.endswith("weight") and quantize is not None:
            view.copy_(_quantized(state, name, quantize))
    write(folder, state, quantization_config=settings)
    return stock


def by_blocks(block, scale="weight_scale_inv", exponents=None):
    """e4m3, as DeepSeek's script does it. `exponents` is the dtype of scales that are powers of two."""

    def quantize(dense):
        rows, cols = block or dense.shape
        largest = torch.nn.functional.max_pool2d(dense.float().abs()[None], (rows, cols), ceil_mode=True)[0] / 448
        factors = largest if exponents is None else largest.log2().ceil().exp2()
        spread = factors.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: len(dense), : dense.shape[1]]
        data = (dense / spread).to(torch.float8_e4m3fn)
        stored = factors if exponents is None else factors.to(torch.float8_e8m0fnu).view(exponents)
        return {"weight": data, scale: stored if block else stored.squeeze()}, data.float() * spread

    return quantize


def compressed(format, activations=None, **arguments):
    """compressed-tensors' own quantiser, and the settings that it writes."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weights = QuantizationArgs(**arguments)
    inputs = activations and QuantizationArgs(**activations)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs, format=format)
    compressor = BaseCompressor.get_value_from_registry(format)

    def quantize(dense):
        whole = dense.shape
        block = weights.block_structure or (1, weights.group_size or whole[1])
        pool = lambda each: torch.nn.functional.max_pool2d(each[None], block, ceil_mode=True)[0]  # noqa: E731
        low, high = (
            (dense.min()[None], dense.max()[None]) if weights.strategy == "tensor" else (-pool(-dense), pool(dense))
        )
        state = {"weight": dense}
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(dense.min(), dense.max())
        found = calculate_qparams(low, high, weights, state.get("weight_global_scale"))
        state = compressor.compress(
            state | dict(zip(("weight_scale", "weight_zero_point"), found, strict=True)), scheme
        )
        return state, compressor.decompress(state, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    return quantize, json.loads(config.model_dump_json())
