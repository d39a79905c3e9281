from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.steps.model import settle
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from support.pair_jobs import write_link_job


@pytest.mark.parametrize("key", ["train.temperature", "model.length_power"])
def test_a_key_that_the_head_chosen_by_auto_would_ignore_is_refused(tmp_path, key):
    job = load_job(write_link_job(tmp_path, relations=3, undirected=False), {"model.type": "auto", key: 0.25})
    with StageStore(tmp_path / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
    with pytest.raises(InputError, match=f"{key} is 0.25, .* only model.link_head: cosine"):
        settle(SimpleNamespace(job=job), graph)
