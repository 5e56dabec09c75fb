"""Other libraries' interfaces on these ops: `transformers`, `trl`, `transformer_engine` and `liger`.

Import the one you need. Only the first two need their libraries to be installed.
"""
