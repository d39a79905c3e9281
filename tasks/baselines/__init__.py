"""The baselines stage: boosted trees on the node table, without and with what each node's neighbours add."""
