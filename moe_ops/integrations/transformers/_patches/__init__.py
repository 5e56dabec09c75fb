"""What `optimize` can change in a model. Each file has a `PATCH`, which `base.py` describes."""
