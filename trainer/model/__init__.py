"""Encoders, and running their layers."""
