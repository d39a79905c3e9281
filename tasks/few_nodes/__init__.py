"""What `predict --ids` and `explain` do with a stored graph and a model, in the user's ids, columns and units."""
