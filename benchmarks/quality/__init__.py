"""Scores of the example jobs on public graphs. See docs/benchmarks/quality.md."""
