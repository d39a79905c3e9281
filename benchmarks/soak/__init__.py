"""A month of nightly runs, most of them with a fault."""
