"""Checks, for the card given, that Triton deals a decoding product's weights as `Product.DEALT` says."""

import re
import sys

import moe_ops

from ..support.ahead_of_time import CARDS, compile_for, name_of, planning, skip_optimising
from .lora_cases import meta
from .quant_cases import E, weight

CASES = (("nf4", 8), ("int8", 8), ("mxfp4", 8), ("int4", 16))


def main(card):
    skip_optimising()
    for format, rows in CASES:
        with moe_ops.batch_invariant(), planning(card) as launches:
            offsets = meta(E, trained=False).int()
            moe_ops.grouped_mm(meta(rows * E, 64, trained=False), weight(format, 64, 64).mT, offsets)
        (launch,) = (each for each in launches if name_of(each) == "grouped_mm")
        widths = set(map(int, re.findall(r"kWidth = (\d+)", compile_for(card, launch).asm["ttgir"])))
        assert (widths or {2}) == {launch.config.constants["P"].DEALT or 2}, (format, rows, widths)


if __name__ == "__main__":
    main(CARDS[int(sys.argv[1])])
