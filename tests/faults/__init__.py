"""The known ways in which such kernels fail: one file per kind of fault, over every op and path.

Tests share a few shapes and vary the values, because each new shape costs several compilations.
"""
