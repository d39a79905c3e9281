"""Dask workers, the ranks' processes, and their supervision."""
