"""The cuda back end: the leaves as Triton kernels, and the whole call as one CUDA graph."""
