"""Other libraries' interfaces on these ops: `transformers`, `trl`, `transformer_engine` and `liger`.

Import the one you need. Only the first two need their libraries to be installed.
"""

from ._pickling import unpickled

# Pickles name it, so it has an address that outlasts the layout of this package.
unpickled.__module__ = __name__
