"""Device functions that several families of kernels share."""
