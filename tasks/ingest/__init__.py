"""The ingest stage: a user's files become a `halograph.storage.graph.StoredGraph`."""

from halograph.tasks.ingest.stage import ingest, ingest_job

__all__ = ["ingest", "ingest_job"]
