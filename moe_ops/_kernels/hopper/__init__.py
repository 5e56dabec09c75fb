"""Hand-scheduled kernels for Hopper, in Gluon."""
