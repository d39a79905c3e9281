"""The guard against drift: measuring features and scores, and comparing them with those of a model's training."""
