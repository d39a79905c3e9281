"""The CPU layers against DGL and PyG. Run `python -m benchmarks.kernels --help`."""
