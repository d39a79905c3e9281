"""MLflow: the journal that delivers a run's records, their names, and the model registry."""
