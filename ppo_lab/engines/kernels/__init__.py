"""The `cpu_kernels` engine: the forward pass, the backward pass and Adam for MLP policies, in Numba and BLAS."""
