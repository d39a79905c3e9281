from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.steps.model import Adopted, ready_to_score, settle
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.site import Site
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.workload import workload_of
from halograph.trainer.features.survey import is_surveyed
from support.compact_jobs import NODES, words, write_compact_job
from support.jobs import assign, change_nodes
from support.pair_jobs import write_link_job


@pytest.mark.parametrize("key", ["train.temperature", "model.length_power"])
def test_a_key_that_the_head_chosen_by_auto_would_ignore_is_refused(tmp_path, key):
    job = load_job(write_link_job(tmp_path, relations=3, undirected=False), {"model.type": "auto", key: 0.25})
    with StageStore(tmp_path / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
    with pytest.raises(InputError, match=f"{key} is 0.25, .* only model.link_head: cosine"):
        settle(SimpleNamespace(job=job), graph)


def test_a_model_that_takes_todays_rule_for_gaps_is_planned_with_the_layout_of_that_rule(tmp_path):
    job_file, rows = write_compact_job(tmp_path, "words"), words(NODES)
    trained = assign(job_file, 1)
    rows[5, 9] = np.nan
    change_nodes(job_file, features=list(rows))
    job = load_job(job_file, {"data.fill": "zero"})
    with StageStore(tmp_path / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        members = [SimpleNamespace(name="w", gpu_bytes=0, memory_bytes=1 << 30)]
        run = SimpleNamespace(job=job, site=Site(), cluster=SimpleNamespace(pool=pool, members=members))
        model = ready_to_score(run, graph, Adopted(trained.card(), trained.model, (), None, job))
    assert model.card == trained.card() and is_surveyed(graph, model.card)
    assert workload_of(job, model.card, graph).compact[0].row_bytes < 100
