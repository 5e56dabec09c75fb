"""fp8 with one scale for all rows, and one for each expert."""

from .fp8 import WHOLE
from .fp8_row import Fp8Row


class Fp8Tensor(Fp8Row):
    """Its scales broadcast, so the kernels read them as row scales with strides of 0."""

    name, title = "tensor", "per tensor"
    rows_block = weight_block = (WHOLE, WHOLE)
    gradient_rows = None
