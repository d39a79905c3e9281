"""Unequal clusters, emulated on one machine."""
