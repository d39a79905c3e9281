"""The train stage, and settling the model before it."""
