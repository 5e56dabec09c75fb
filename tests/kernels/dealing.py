"""Checks, for the card given, that Triton deals a decoding product's weights as `Product.DEALT` says.

`--all` takes every dtype of scales and rows, every size of tile, and the layer's kernels too.
"""

import itertools
import re
import sys

import torch

import moe_ops

from ..support.ahead_of_time import CARDS, laid_out, name_of, planning
from .lora_cases import BF16, FP32, meta
from .quant_cases import FORMATS, GROUPS, E, weight

WEIGHTS = [*((format, None) for format in FORMATS), *GROUPS]


def scaled_in(dtype, w):
    if w.scale.element_size() == 1:
        return w
    return moe_ops.QuantizedWeight(w.format, w.data, w.scale.to(dtype), zero_point=w.zero_point)


def launches_of(card, format, group, scales=BF16, dtype=BF16, rows=8, step=1, K=256, is_layer=False):
    """With a `step`, the rows cannot be read by fours."""
    x = meta(rows * E, K * step, dtype=dtype, trained=False)[:, ::step]
    w_up, w_down = (scaled_in(scales, weight(format, *shape, group)) for shape in ((512, K), (K, 256)))
    with moe_ops.batch_invariant(), planning(card) as launches:
        if is_layer:
            ids, probs = (meta(rows, 2, dtype=each, trained=False) for each in (torch.int64, FP32))
            moe_ops.experts(x[:rows], ids, probs, w_up, w_down)
        else:
            moe_ops.grouped_mm(x, w_up.mT, meta(E, trained=False).int())
    return [each for each in launches if getattr(each.config.constants.get("P"), "CODING", None)]


def main(card, is_thorough):
    variants = [{}]
    if is_thorough:
        variants += [dict(scales=FP32), dict(scales=torch.float16, dtype=torch.float16), dict(rows=16), dict(step=2)]
        variants += [dict(is_layer=True, rows=rows) for rows in (1, 16)]
        variants += [dict(K=128), dict(is_layer=True, rows=4 * E, K=1024), dict(is_layer=True, rows=8 * E)]
    wrong = []
    for stored, variant in itertools.product(WEIGHTS, variants):
        launches = launches_of(card, *stored, **variant)
        assert launches, (stored, variant)
        for launch in launches:
            widths = set(map(int, re.findall(r"kWidth = (\d+)", laid_out(card, launch)))) or {2}
            if widths != {dealt := launch.config.constants["P"].DEALT or 2}:
                wrong.append(f"{stored} {variant} {name_of(launch)}: {widths} in place of {dealt}")
    return "\n".join(wrong) or None


if __name__ == "__main__":
    sys.exit(main(CARDS[int(sys.argv[1])], "--all" in sys.argv))
