"""Packed experts that stay in host memory, and visit the card a layer at a time.

Saved-tensor hooks give autograd a description in the place of each weight, and fetch it again in backward. They pass
every other tensor on to the hooks that were in force, such as a checkpoint's. With the CPU as the device all of this
runs but the streams and the pinning.
"""
