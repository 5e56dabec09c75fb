"""A decoder's layers run on a batch without its padding, and from CUDA graphs."""
