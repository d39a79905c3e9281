"""Mini-batch training: sampling, prefetching and the feature cache."""
