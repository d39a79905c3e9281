"""What one rank runs. Nothing here imports Prefect, Dask or MLflow."""
