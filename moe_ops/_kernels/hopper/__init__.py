"""Warp-specialised kernels for Hopper, in Gluon.

They are near their register limits: after a change, look for spills and runs of `MOV` in the main loop. ptxas awaits a
load wherever a scoreboard that it shares is awaited, and hoists arithmetic above a copy. An epilogue therefore
prefetches through shared memory, after its stores.

Gluon cannot choose a multicast's receivers at run time, and Triton 3.6 has no copy that fetches its whole cache line.
`_runtime/ptx.py` writes those forms into a kernel's PTX.
"""
