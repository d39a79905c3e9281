"""The Prefect and MLflow servers, the schedule, and the check of a site."""
