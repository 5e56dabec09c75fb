"""What `fuse_loss` needs. `model.py` has the function, and says how the parts work together."""
