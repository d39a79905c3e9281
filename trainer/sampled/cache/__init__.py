"""Sampled mode's caches. `directory`, `tuning` and `forecast` work on ids alone, so planning needs no torch."""
