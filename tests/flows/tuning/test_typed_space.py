"""What is searched for related tables and in time, and what is written of it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import yaml

from halograph.flows.config.job_file import load_job
from halograph.flows.run.request import Request
from halograph.flows.tuning.search import next_settings
from halograph.flows.tuning.space import Space
from halograph.flows.tuning.study import Trial
from halograph.flows.tuning.trial_card import trial_card
from halograph.flows.tuning.tuned_file import TunedFile
from halograph.flows.tuning.usual_space import Traits
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train import model_card, recipe
from support.pair_jobs import write_link_job
from support.tables import write_shop

IN_TIME = {"train.fanouts", "train.neighbours"}
DATE = "2024-04-11"
PAIR_TASKS = [pytest.param(task, marks=pytest.mark.slow) for task in ("edge_classification", "link_prediction")]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as threads:
        yield threads


def prepared(path, pool):
    job = load_job(path, date=DATE)
    with StageStore(path.parent / "workspace") as store:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
    job, chosen = recipe.settled(job, graph)
    card = model_card.draft_card(job, graph, pool)
    return Space.of(job, Traits.of(graph, card), check=partial(trial_card, card, graph)), graph, card, chosen


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("task", ["node_classification", *PAIR_TASKS])
def test_every_trial_can_be_trained_is_priced_as_it_is_and_can_be_written(tmp_path, pool, task, timed):
    predict = {"as_of": "{date}"} if timed and task == "node_classification" else {}
    path = write_shop(tmp_path, task=task, timed=timed, model={"type": "auto"}, predict=predict)
    space, graph, own, chosen = prepared(path, pool)
    assert space.dimensions.keys() & IN_TIME == (IN_TIME if timed else set())
    assert {"sage", "gat"} <= set(space.dimensions["model.type"].values) and "train.mode" not in space.dimensions
    tuned, trials = TunedFile.of(Request.of(path, [], DATE)), []
    for number in range(1, 6):
        settings = next_settings(space, trials, lambda _: True)
        trials.append(Trial(number, settings, state="failed"))
        job = space.job_with(settings)
        real, priced = model_card.draft_card(job, graph, pool), trial_card(own, graph, job)
        assert (priced.inputs, priced.types) == (real.inputs, real.types)
        tuned.write(chosen | settings, "From a test.")
        assert load_job(tuned.path, date=DATE) == job
    assert yaml.safe_load(tuned.path.read_text())["predict"] == predict


@pytest.mark.parametrize(
    ("space", "message"),
    [({"train.mode": ["sampled", "full"]}, "holds 'full'"), ({"model.type": ["gcn"]}, "features of .* 'rated'")],
)
def test_own_values_that_would_leak_or_lose_data_are_refused_before_any_trial(tmp_path, pool, space, message):
    with pytest.raises(InputError, match=message):
        prepared(write_shop(tmp_path, timed=True, tune={"space": space}), pool)


def test_a_typed_job_that_runs_as_a_plain_one_is_written_with_its_own_keys(tmp_path, pool):
    path = write_link_job(tmp_path, features=False, model={"type": "auto"})
    knows = {"path": "edges.parquet", "src_type": "user", "dst_type": "user"}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"data": {"edge_types": {"knows": knows}}}))
    space, *_, chosen = prepared(path, pool)
    tuned = TunedFile.of(Request.of(path, [], DATE))
    tuned.write(chosen | {"data.nodes.embedding": 24}, "From a test.")  # as a warm start chooses
    written = load_job(tuned.path)
    assert (written.model, written.data.edges, written.vector_width) == (space.job.model, space.job.data.edges, 24)
