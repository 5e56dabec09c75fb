"""The experts as every op of the layer takes them, whatever their weights, gate or adapters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats import RECIPES
from ..._formats.encoded import Encoded
from ..._runtime import invariance
from ..._values.activations import activation_of
from ..._values.operands import Fp8Copies, LoRA, Maps, Mlps, Weight
from ..common.adapters import adapter_of
from ..common.checks import surely
from ..common.dtypes import cast_weight, is_transposed
from ..common.encodings import pin_weights
from ..common.library import call, pin

# How a schema spells the fields of `Experts`.
WEIGHTS = "Tensor w_up, Tensor w_down, Tensor? up_bias, Tensor? down_bias"
ACTIVATION = "str activation, float alpha, float limit"
EXTRAS = (
    "Tensor? up_a=None, Tensor? up_b=None, float up_scale=1.0, Tensor? down_a=None, Tensor? down_b=None,"
    " float down_scale=1.0, str? up_format=None, Tensor? w_up_scale=None, Tensor? w_up_global_scale=None,"
    " str? down_format=None, Tensor? w_down_scale=None, Tensor? w_down_global_scale=None"
)
_COPIES = [f"{side}_fp8_{part}" for side in ("up", "down") for part in Fp8Copies._fields]
COPIES = ", ".join(f"Tensor? {name}=None" for name in _COPIES)
FP8 = f"str? fp8=None, {COPIES}"


class Masters(NamedTuple):
    """The tensors that receive the gradients of weights which were cast for the call."""

    up_master: Tensor | None = None
    down_master: Tensor | None = None
    gate_master: Tensor | None = None


class Experts(NamedTuple):
    """Weights are `[E, out, in]`. Where one has a format, `w_up` or `w_down` is its data."""

    w_up: Tensor
    w_down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    alpha: float
    limit: float
    # `alpha` and `limit` in their place, where a graph computes them.
    clamp: Tensor | None = None
    # With it, `w_up` is only the second half of the up projection.
    w_gate: Tensor | None = None
    up_a: Tensor | None = None
    up_b: Tensor | None = None
    up_scale: float = 1.0
    down_a: Tensor | None = None
    down_b: Tensor | None = None
    down_scale: float = 1.0
    up_format: str | None = None
    w_up_scale: Any = None
    w_up_global_scale: Tensor | None = None
    down_format: str | None = None
    w_down_scale: Any = None
    w_down_global_scale: Tensor | None = None
    # The recipe, and each weight's `Fp8Copies` if they were made beforehand.
    fp8: str | None = None
    up_fp8_data: Tensor | None = None
    up_fp8_scale: Tensor | None = None
    up_fp8_back: Tensor | None = None
    up_fp8_back_scale: Tensor | None = None
    up_fp8_peaks: Tensor | None = None
    down_fp8_data: Tensor | None = None
    down_fp8_scale: Tensor | None = None
    down_fp8_back: Tensor | None = None
    down_fp8_back_scale: Tensor | None = None
    down_fp8_peaks: Tensor | None = None

    @property
    def is_adapted(self) -> bool:
        return self.up_a is not None or self.down_a is not None

    @property
    def is_quantized(self) -> bool:
        return self.up_format is not None or self.down_format is not None

    def adapters(self) -> tuple[LoRA | None, LoRA | None]:
        return adapter_of(self.up_a, self.up_b, self.up_scale), adapter_of(self.down_a, self.down_b, self.down_scale)

    def weights(self) -> tuple[Any, Any]:
        up, down = self.up_format, self.down_format
        return (
            self.w_up if up is None else Encoded(up, self.w_up, self.w_up_scale, self.w_up_global_scale),
            self.w_down if down is None else Encoded(down, self.w_down, self.w_down_scale, self.w_down_global_scale),
        )

    def copies(self) -> tuple[Any, ...]:
        """The fields of both weights' `Fp8Copies`."""
        return self[_UP_COPIES:]

    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of `TENSORS`."""
        return (*self[:4], *self[7:11], *self[12:14], *self[16:18], *self[19:21], *self.copies())

    def packs_transposed(self) -> bool:
        """How the adapters are packed: see `Packed`."""
        return self.up_format is None and is_transposed(self.w_up)

    def can_fuse(self) -> bool:
        """Whether the fused ops take these experts.

        Their backward takes a separate `w_up` as it would an adapter's factor: dense, with a rank that 16 divides.
        """
        w_gate, w_up, is_plain = self.w_gate, self.w_up, not (self.is_adapted or self.is_quantized)
        is_plain = is_plain and self.fp8 is None
        if w_gate is None and is_plain:
            return True
        if any([surely(size == 0) for size in (*w_up.shape, *self.w_down.shape)]):
            return False
        if w_gate is None:
            return True
        is_dense = w_gate.is_contiguous() and w_up.is_contiguous()
        return is_plain and self.up_bias is None and is_dense and int(w_up.shape[1]) % 16 == 0

    def cast(self, dtype: torch.dtype) -> tuple["Experts", Masters]:
        """With the dense weights as operands of `dtype`. An fp8 recipe quantises them as they are."""
        if self.fp8 is not None:
            scales = [None if each is None else each.float() for each in (self.w_up_scale, self.w_down_scale)]
            return self._replace(w_up_scale=scales[0], w_down_scale=scales[1]), Masters()
        w_up, up_master = (self.w_up, None) if self.up_format else cast_weight(self.w_up, dtype)
        w_down, down_master = (self.w_down, None) if self.down_format else cast_weight(self.w_down, dtype)
        w_gate, gate_master = (None, None) if self.w_gate is None else cast_weight(self.w_gate, dtype)
        return self._replace(w_up=w_up, w_down=w_down, w_gate=w_gate), Masters(up_master, down_master, gate_master)

    def with_peaks(self) -> "Experts":
        """Backward quantises the weights again, and under `"tensor"` it need not read them twice for that."""
        sides = (self.w_up, self.up_fp8_data), (self.w_down, self.down_fp8_data)
        up, down = (call("_peaks", w.detach()) if copy is None else None for w, copy in sides)
        return self._replace(up_fp8_peaks=up, down_fp8_peaks=down)

    def pin(self) -> None:
        pin_weights(*self.weights())
        for each in (self.w_gate, self.up_a, self.up_b, self.down_a, self.down_b, *self.copies()):
            pin(*(() if each is None else each.shape))

    def mlps(self, adapters: tuple[LoRA | None, LoRA | None] | None = None) -> Mlps:
        """As the products read them. `adapters` take the place of their own."""
        (w_up, w_down), (up, down) = self.weights(), adapters or self.adapters()
        gate = None if self.w_gate is None else self.w_gate.mT
        recipe = None if self.fp8 is None else RECIPES[self.fp8]
        of_up, of_down = Fp8Copies(*self[_UP_COPIES:_DOWN_COPIES]), Fp8Copies(*self[_DOWN_COPIES:])
        return Mlps(
            Weight(w_up.mT, self.up_bias, adapter=up, gate=gate, recipe=recipe, copies=of_up),
            activation_of(self.activation, self.alpha, self.limit, self.clamp),
            Weight(w_down.mT, self.down_bias, adapter=down, recipe=recipe, copies=of_down),
        )


# Where the fields of fp8 begin.
RECIPE, _UP_COPIES, _DOWN_COPIES = map(Experts._fields.index, ("fp8", "up_fp8_data", "down_fp8_data"))
BUNDLES: dict[str, Any] = dict(maps=Maps, experts=Experts, masters=Masters, mlps=lambda experts: experts.mlps())
TENSORS: tuple[Any, ...] = Experts._make(Experts._fields).tensors()


def stored_parts(w: Any) -> tuple[Any, tuple[Any, ...]]:
    """A dense or quantised weight as `Experts` holds it: the data, then its format, scale and extra tensor."""
    if not isinstance(w, Encoded):
        return w, (None, None, None)
    invariance.is_on()  # for Dynamo's guard
    return w.data, (w.format, w.scale, w._extra)
