"""Loading and saving checkpoints whose experts stay packed.

A *reader* checks one publisher's settings, and turns its tensors into *pieces*: quantised matrices that are described
but not yet read. `places.py` says where each goes in the model, `stacks.py` gathers the experts', and `plan.py` checks
them all. transformers' own loader then takes the result as a state dict. Every save goes through `atomic.py`.
"""
