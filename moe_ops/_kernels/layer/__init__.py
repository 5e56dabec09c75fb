"""The expert layer's fused kernels."""
