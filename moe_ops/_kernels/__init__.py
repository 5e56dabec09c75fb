"""Triton kernels, each beside the *program* that chooses its tiles and launches it through a `Runner`."""
