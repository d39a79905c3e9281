"""The CUDA back end: Triton kernels and cuSPARSE. `halograph.kernels.gpu.backend` is the way in."""
