"""The stages around the two GEMMs, in plain Triton.

Every kernel of a call is a programmatic dependent launch: it may start while the one before it
still runs, and `await_earlier_launch` holds it until that one has finished. Routing's last kernel
has finished before the first GEMM lets its successor start, so the kernels after that GEMM may read
the routing tables and the caller's inputs before they wait.
"""
