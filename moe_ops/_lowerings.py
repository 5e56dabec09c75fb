"""Makes the checkout's `lowerings` folder the package `moe_ops._lowerings`, whatever else is named `lowerings`.

A wheel has the folder itself under that name, and Python then prefers it to this file.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "lowerings")]
