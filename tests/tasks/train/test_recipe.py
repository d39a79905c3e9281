"""What `model.type: auto` chooses, and what it leaves to the user."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.job import Job, TrainSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.adoption import setting_warnings, with_settings_of
from halograph.tasks.train.recipe import settled
from halograph.trainer.model.model import Model
from halograph.trainer.optimiser import learning_rate
from support.jobs import account_here, account_of, assign, change_nodes, losses, write_job


def auto_job(folder, **options):
    path = write_job(folder, **options)
    text = path.read_text().partition("model:")[0] + "model: {type: auto}\n"
    path.write_text(text + ("task: node_regression\n" if options.get("labels") == "number" else ""))
    return path


def graph_of(path):
    with StageStore(path.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        return StoredGraph.open(ingest_job(load_job(path), store, pool).folder)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = auto_job(tmp_path_factory.mktemp("auto"))
    return path, graph_of(path)


def test_the_choices_written_into_a_plain_job_give_the_same_job(small):
    path, graph = small
    for sized in (graph, replace(graph, num_edges=10**8)):
        job, chosen = settled(load_job(path), sized)
        assert type(job) is Job and job == load_job(path, chosen)


def test_a_job_without_auto_is_left_as_it_is(small):
    path, graph = small
    job = load_job(path, {"model.type": "gcn"})
    assert settled(job, graph) == (job, {})
    assert (job.data.normalize, job.data.degrees, job.model.head, job.train.schedule) == (
        "none",
        False,
        False,
        "constant",
    )


@pytest.mark.parametrize(
    ("given", "follows"),
    [
        ({"model.dropout": 0.5, "train.weight_decay": 5e-4, "data.normalize": "none"}, {}),  # the plain defaults
        ({"model.aggr": "max"}, {"model.type": "sage"}),
        ({"model.heads": 4, "train.mode": "sampled"}, {"model.type": "gat", "model.hidden": 16}),
        ({"model.head": False}, {"model.label_inputs": False}),
        ({"train.fanouts": [5, 5, 5]}, {"model.layers": 3}),
        ({"model.layers": 4, "train.mode": "sampled"}, {"train.fanouts": [15, 10, 5, 5]}),
        ({"train.epochs": 1000}, {"train.patience": 400}),
        ({"train.patience": None}, {}),
    ],
)
def test_a_key_that_the_job_sets_is_kept_and_the_others_follow(small, given, follows):
    path, graph = small
    job, chosen = settled(load_job(path, given), graph)
    assert not given.keys() & chosen.keys()
    assert follows.items() <= chosen.items()
    assert job == load_job(path, given | chosen)


def test_the_recipe_follows_the_data(small):
    path, graph = small

    def chosen(**changes):
        return settled(load_job(path), replace(graph, **changes))[1]

    text = [{"name": "bio", "kind": "text", "width": 32}]
    assert (chosen()["train.mode"], chosen(num_edges=10**7)["train.mode"]) == ("full", "sampled")
    assert chosen(num_nodes=100_000, columns=text)["train.mode"] == "sampled"
    assert chosen(weighted=True)["model.type"] == "gcn"
    assert chosen(classes=tuple(range(100)))["model.hidden"] > chosen()["model.hidden"]
    assert chosen(columns=text)["model.input_dropout"] > chosen()["model.input_dropout"] == 0
    assert chosen()["model.label_inputs"] and not chosen(num_nodes=10**8)["model.label_inputs"]


def test_a_warm_start_keeps_its_shape_though_the_graph_has_outgrown_it(small):
    path, graph = small
    first, chosen = settled(load_job(path), graph)
    later, _ = settled(load_job(path), replace(graph, num_edges=10**8), assign(path, 1, chosen).card())
    assert (later.model, later.train.mode) == (first.model, "sampled")


def test_scoring_warns_only_of_the_keys_that_an_auto_job_gives(small):
    path, graph = small
    card = assign(path, 1, settled(load_job(path), graph)[1] | {"data.normalize": "standard"}).card()
    assert setting_warnings(card, load_job(path)) == []
    assert type(with_settings_of(card, load_job(path))) is Job
    [warning] = setting_warnings(card, load_job(path, {"model.hidden": 7}))
    assert warning.endswith("model.hidden 64 (not 7).")


def test_label_inputs_without_a_head_are_refused(small):
    path, graph = small
    with pytest.raises(InputError, match=r"model\.head is False, but must be true"):
        settled(load_job(path, {"model.head": False, "model.label_inputs": True}), graph)


@pytest.mark.parametrize(("labels", "mode"), [("class", "full"), ("number", "sampled"), ("list", "full")])
def test_every_task_trains_alike_on_one_worker_and_on_three(tmp_path, labels, mode):
    path = auto_job(tmp_path, labels=labels)
    given = {"train.mode": mode, "train.epochs": 6, "train.precision": "float64"}
    settings = given | settled(load_job(path, given), graph_of(path))[1]
    alone, spread = account_here(assign(path, 1, settings)), account_of(assign(path, 3, settings), 3)
    np.testing.assert_allclose(losses(spread), losses(alone), rtol=1e-8)
    assert spread.test == pytest.approx(alone.test, rel=1e-8)


@pytest.mark.parametrize("labels", ["class", "number", "list"])
def test_the_recipe_as_it_is_beats_a_constant(tmp_path, labels):
    path = auto_job(tmp_path, labels=labels)
    account = account_here(assign(path, 1, settled(load_job(path), graph_of(path))[1]))
    metric = {"class": "accuracy", "number": "r2", "list": "micro_f1"}[labels]
    assert account.test[metric] > account.baselines["constant"]["test"][metric] + 0.15


def test_input_dropout_drops_wide_columns_and_spares_narrow_ones(tmp_path):
    path = write_job(tmp_path, model={"input_dropout": 0.5, "dropout": 0.0})
    change_nodes(path, age=np.arange(240.0), features=list(np.ones((240, 40), np.float32)))
    card = assign(path, 1, {"data.nodes.features": ["age", "features"]}).card()
    assert [column.width for column in card.transform.columns] == [1, 40]
    dropped = Model(card, torch.device("cpu")).layer_input(0, torch.ones(200, 41), torch.arange(200), "native", step=0)
    assert (dropped[:, 0] == 1).all() and (dropped[:, 1:] == 0).float().mean() == pytest.approx(0.5, abs=0.03)


def test_the_cosine_schedule_warms_up_and_then_falls():
    train = TrainSettings(schedule="cosine", lr=0.1, epochs=20)
    rates = np.array([learning_rate(train, step, steps_per_epoch=10) for step in range(200)])
    assert rates.argmax() == 9 and rates[0] == pytest.approx(0.01) and rates[100] == pytest.approx(0.05)
    assert 0 < rates[-1] < 1e-4
    assert learning_rate(replace(train, schedule="constant"), 150, 10) == 0.1
