"""Translations for what earlier releases saved. Nothing else in the package uses them.

`tests/test_released.py` runs files of each format version.
"""

from . import head, layer, parallel, pickles

__all__ = ["head", "layer", "parallel", "pickles"]
