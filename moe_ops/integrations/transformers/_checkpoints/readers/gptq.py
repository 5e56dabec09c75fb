"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, all with the outputs along their last dimension."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....._formats.fp8 import WHOLE
from ..._owners import refuse
from ..files import Stored
from ..pieces import Piece
from .reader import Reader, Tensors, flip_signs, from_words, int8_of, misfit, to_words


class _Packed(Reader):
    data_suffix, scale_suffix = "qweight", "scales"

    def _read_layers(self, settings: dict[str, Any], *bits: int) -> list[dict[str, Any]]:
        """The settings, and those of the layers that differ from them."""
        others = (settings.get("dynamic") or settings.get("extra_config") or {}).values()
        layers = [settings, *(settings | each for each in others if each and each.get("bits", 0) < 16)]
        for layer in layers:
            self.require(layer, "bits", *bits)
        self.blocks = list(dict.fromkeys((1, max(each.get("group_size", 128), WHOLE)) for each in layers))
        return layers

    is_symmetric: bool

    def _data(self, words: Stored, bits: int) -> tuple[Stored, Any]:
        """As `[out, in]`, and the way back."""
        raise NotImplementedError

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        """Unsigned, as `[groups, out]`."""
        raise NotImplementedError

    def _piece(self, tensors: Tensors, module: str) -> Piece:
        name, data_name = module + ".weight", module + ".qweight"
        words, zeros = tensors.take(data_name, module + ".scales"), tensors.take(module + ".qzeros", data_name)
        scale, order = tensors.left.pop(module + ".scales"), tensors.first_of(module + ".g_idx")
        if any(len(each.shape) != 2 for each in (words, zeros, scale)) or {words.dtype, zeros.dtype} != {torch.int32}:
            misfit(name, "qweight and qzeros must be int32 matrices, and the scales a matrix")
        groups, rows = scale.shape
        bits = next((bits for bits in (4, 8) if zeros.shape == (groups, -(-rows * bits // 32))), None)
        if bits is None:
            misfit(name, f"scales {[*scale.shape]} do not go with zero points {[*zeros.shape]}")
        data, restore = self._data(words, bits)
        centred = lambda each: self._zeros(each, bits)[:, :rows].mT.int() - 2 ** (bits - 1)  # noqa: E731
        zero_point = zeros.mapped(centred, (rows, groups), torch.int8)

        def checked(values: Tensor) -> Tensor:
            if self.is_symmetric and zero_point.read().any():
                misfit(name, "the config calls them symmetric, but their zero points are not in the middle")
            if order is not None and (order.read().diff() < 0).any():
                misfit(name, "the config does not say desc_act=True, but their groups are reordered")
            return values.mT

        options: dict[str, Any] = {} if self.is_symmetric else {"zero_point": zero_point}
        return self.piece(
            name, data_name, data, scale.mapped(checked, (rows, groups)), self.blocks, restore=restore, **options
        )

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        for module in tensors.stems(".scales", ".weight"):
            yield self._piece(tensors, module)


class Gptq(_Packed):
    """It packs along the inputs. Its first version stores each zero point less one."""

    title = "GPTQ checkpoints"

    def __init__(self, settings: dict[str, Any]) -> None:
        for name in ("checkpoint_format", "format"):
            self.require(settings, name, None, "gptq", "gptq_v2")
        self.require(settings, "pack_dtype", "int32", None)
        self.require(settings, "rotation", None)
        layers = self._read_layers(settings, 4, 8)
        for layer in layers:
            if not layer.get("static_groups") and layer.get("group_size") != -1:
                self.require(layer, "desc_act", False, None)
        self.is_symmetric = all(each.get("sym", True) for each in layers)
        self.is_first = "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))
        # GPTQModel subtracts from whole words, so that a zero point of 0 borrows from its neighbour.
        self.borrows = "gptqmodel" in str(settings.get("meta"))

    def _data(self, words: Stored, bits: int) -> tuple[Stored, Any]:
        if bits == 4:
            return words.mT, lambda each: each.mT
        return int8_of(words.mT, 4 * words.shape[0]), lambda each: flip_signs(each).view(torch.int32).mT

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        if self.is_first and self.borrows:
            return from_words(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        return (from_words(words, bits) + self.is_first) & (2**bits - 1)


class Awq(_Packed):
    """It packs along the outputs, the even ones of each eight before the odd ones."""

    title = "AWQ checkpoints"

    def __init__(self, settings: dict[str, Any]) -> None:
        for name in ("version", "format"):
            self.require(settings, name, None, "gemm", "GEMM")
        self.require(settings, "backend", *{settings.get("backend"), None} - {"llm-awq"})
        older = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", 128)}
        self._read_layers(older | settings, 4)
        self.is_symmetric = not settings.get("zero_point", True)

    def _data(self, words: Stored, bits: int) -> tuple[Stored, Any]:
        def restore(data: Tensor) -> Tensor:
            return to_words(from_words(data[0], 4).mT.unflatten(1, (-1, 4, 2)).mT.flatten(1))

        cols, rows = words.shape[0], 8 * words.shape[1]
        if cols % 8:
            refuse(self.title, f"rows of {cols} weights, which 8 does not divide")
        return words.mapped(lambda each: to_words(self._zeros(each, 4).mT), (rows, cols // 8)), restore

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        return from_words(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1)


def auto_round(settings: dict[str, Any]) -> Reader:
    """AutoRound writes either layout."""
    packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    if settings.get("data_type", "int") != "int":
        refuse("AutoRound checkpoints", f"data_type={settings['data_type']!r}")
    if "awq" in packing:
        return Awq(settings | {"zero_point": not settings.get("sym", True)})
    return Gptq(settings | {"checkpoint_format": "gptq" if "auto_gptq" in packing else "gptq_v2"})
