from concurrent.futures import ThreadPoolExecutor

import pytest

from halograph.storage.stages import StageStore


@pytest.fixture
def store(tmp_path):
    with StageStore(tmp_path / "workspace") as store:
        yield store


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool
