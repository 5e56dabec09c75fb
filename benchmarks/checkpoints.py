"""The time and the host memory of `load_packed` and `save_merged`, on random layers of Qwen3-30B-A3B's sizes.

    python -m benchmarks.checkpoints [--layers 6] [--folder DIR] [fp8] [nvfp4] [int4] [gptq]

It runs on Linux, and writes its files to a temporary folder within DIR. Loading, to the CPU, is compared
with reading the same files into one reused buffer, and with reading them into new memory, as loading must.
"""

import argparse
import ctypes
import gc
import itertools
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_ops.integrations.transformers import load_packed, save_merged

from .report import tables
from .shapes import Row

MIB, E4M3 = 2**20, torch.float8_e4m3fn
_INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
SETTINGS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "int4": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": _INT4}},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
}


def _matrix(layout: str, rows: int, cols: int) -> dict[str, Tensor]:
    data = torch.randint(120, (rows, cols if layout == "fp8" else cols // 2), dtype=torch.uint8)
    if layout == "fp8":
        return {"weight": data.view(E4M3), "weight_scale_inv": torch.rand(-(-rows // 128), -(-cols // 128))}
    if layout == "nvfp4":
        return {"weight": data, "weight_scale": torch.rand(rows, cols // 16).to(E4M3), "weight_scale_2": torch.rand(())}
    words, scale = data.view(torch.int32), torch.rand(rows, cols // 128).bfloat16()
    if layout == "int4":
        return {"weight_packed": words, "weight_scale": scale, "weight_shape": torch.tensor([rows, cols])}
    zeros = torch.full((cols // 128, rows // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": words.mT.contiguous(), "scales": scale.mT.contiguous(), "qzeros": zeros}


def write(folder: Path, layout: str, **sizes: int) -> None:
    """With a shard for each layer, and all of a layer's projections quantised."""
    config = Qwen3MoeConfig(**dict(head_dim=128, vocab_size=16384) | sizes, dtype=torch.bfloat16)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).state_dict().items()}
    files = {}
    for layer in range(config.num_hidden_layers):
        state = {}
        for name, shape in shapes.items():
            if f"layers.{layer}." not in name and (layer or "layers." in name):
                continue
            matrices = {name.removesuffix("weight"): shape} if name.endswith("proj.weight") else {}
            if name.endswith("_proj"):
                sides = ("gate_proj", "up_proj") if "gate_up" in name else ("down_proj",)
                stems = (f"{name.rpartition('.')[0]}.{expert}.{side}." for expert in range(shape[0]) for side in sides)
                matrices = dict.fromkeys(stems, (shape[1] // len(sides), shape[2]))
            state |= {
                stem + end: part for stem, size in matrices.items() for end, part in _matrix(layout, *size).items()
            }
            state |= {} if matrices else {name: torch.randn(shape, dtype=torch.bfloat16)}
        save_file(state, folder / f"model-{layer}.safetensors")
        files |= dict.fromkeys(state, f"model-{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config.quantization_config = SETTINGS[layout]
    config.save_pretrained(folder)


def _evict(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(folder: Path) -> None:
    buffer = bytearray(16 * MIB)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _read_and_keep(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in folder.glob("*.safetensors")]


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measured(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """Its result, its seconds, and by how many MiB it raised the process's resident memory at most."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would serve, and not count
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _mib("VmRSS"), time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start, _mib("VmHWM") - before


def measure(folder: Path, layout: str, repeats: int = 3) -> Row:
    """Each time is the least of its repeats."""
    load_packed(folder, num_hidden_layers=1)  # transformers imports a family's code at its first use
    row: Row = {"table": "Loading and merging", "layout": layout}
    row["GiB"] = sum(each.stat().st_size for each in folder.iterdir()) / 2**30
    jobs = {
        "read, cold": (_evict, _read),
        "load, cold": (_evict, load_packed),
        "read, cached": (_read, _read),
        "read and keep, cached": (_read, _read_and_keep),
        "load, cached": (_read, load_packed),
    }
    model: Any = None
    for _, (name, (prepare, function)) in itertools.product(range(repeats), jobs.items()):
        del model
        prepare(folder)
        model, seconds, peak = _measured(function, folder)
        row[f"{name}, s"] = min(seconds, row.get(f"{name}, s", seconds))
    layer = model.model.layers[0].mlp.experts
    row["loading, MiB"] = peak - sum(each.nbytes for each in model.state_dict().values()) / MIB
    row["dense layer, MiB"] = 6 * layer.num_experts * layer.hidden_dim * layer.intermediate_dim / MIB
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj"], target_parameters=targets))
    _, row["merge, s"], row["merging, MiB"] = _measured(save_merged, model, folder / "merged")
    return row


def main(arguments: list[str] | None = None, **sizes: int) -> list[Row]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", default=["fp8", "nvfp4"], help=f"any of {', '.join(SETTINGS)}")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--folder", type=Path)
    options, rows = parser.parse_args(arguments), []
    if unknown := set(options.layouts) - set(SETTINGS):
        parser.error(f"there is no layout {unknown.pop()}")
    for layout in options.layouts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            write(Path(folder), layout, num_hidden_layers=options.layers, **sizes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows.append(pool.submit(measure, Path(folder), layout).result())
    print(tables(rows))
    return rows


if __name__ == "__main__":
    main()
