"""Prefect flows, the command line, job and site files, and MLflow tracking."""
