"""The formats of frozen, quantised weights, whose activations stay as they are."""

from .fp8 import Float8
from .int4 import Int4
from .int8 import Int8
from .mx import Mxfp4, Mxfp8
from .nf4 import Nf4
from .nvfp4 import Nvfp4
from .quantized import Quantized

FORMATS: dict[str, Quantized] = {
    each.name: each for each in (Float8(), Int8(), Mxfp4(), Nvfp4(), Int4(), Nf4(), Mxfp8())
}

__all__ = ["FORMATS", "Quantized"]
