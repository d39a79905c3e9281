"""The stages of the pipeline: plain functions, which `flows` runs as Prefect tasks."""
