"""Probes that time workers and links, and the meter of an epoch."""
