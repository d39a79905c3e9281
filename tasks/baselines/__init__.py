"""The baselines stage: boosted trees on each example's features, without and with what the graph adds."""
