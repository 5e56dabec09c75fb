"""Other libraries' interfaces on these ops: `transformers`, `transformer_engine` and `liger`.

Import the one you need. Only `transformers` needs its library to be installed.
"""
