"""The stages of the pipeline: plain functions, with a thin Prefect task on top of each."""
