"""Sampled training: cache policies on replayed batches, and whole epochs against DistDGL."""
