import pytest

from halograph.tasks.ingest import edges, features
from halograph.tasks.ingest.readers import lines, parquet, tables
from support.ingesting import Ingester


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path)


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a few thousand rows take the many runs, tasks and pieces that a hundred million take."""
    monkeypatch.setattr(edges, "RUN_EDGES", 512)
    monkeypatch.setattr(features, "PIECE_BYTES", 2000)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(parquet, "BATCH_VALUES", 400)
    monkeypatch.setattr(tables, "_SHARE_BYTES", 4096)
