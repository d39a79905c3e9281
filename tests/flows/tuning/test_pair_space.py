"""What is searched for links and edges."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.tuning.search import next_settings
from halograph.flows.tuning.space import Space
from halograph.flows.tuning.study import Trial
from halograph.flows.tuning.trial_card import trial_card
from halograph.flows.tuning.usual_space import Traits
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train import model_card, recipe
from support.pair_jobs import write_edge_job, write_link_job

ALWAYS = {"train.lr", "train.negatives", "train.negatives_by", "model.hidden", "model.link_head"}
COSINE = {"train.temperature", "model.length_power"}
LIGHT = {"features": False, "model": {"type": "lightgcn", "link_head": "cosine"}, "train": {"temperature": 0.2}}
TRIPLES = {"features": False, "relations": 3, "model": {"layers": 0}}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as threads:
        yield threads


def prepared(path, pool, held=()):
    job = load_job(path)
    with StageStore(path.parent / "workspace") as store:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
    job = recipe.settled(job, graph)[0]
    card = model_card.draft_card(job, graph, pool)
    return Space.of(job, Traits.of(graph, card), held=held, check=partial(trial_card, card, graph)), graph, card


@pytest.mark.parametrize(
    ("options", "held", "keys"),
    [
        (LIGHT, (), ALWAYS | COSINE | {"model.layers", "train.embedding_penalty"}),
        (LIGHT, ["model.link_head"], ALWAYS - {"model.link_head"} | COSINE | {"model.layers"}),
        (
            LIGHT | {"features": True},
            ["model.link_head", "model.layers", *COSINE],
            ALWAYS - {"model.link_head"} | {"train.weight_decay", "model.input_dropout"},
        ),
        (TRIPLES, (), ALWAYS | {"model.input_dropout", "train.embedding_penalty"}),
        (
            TRIPLES | {"data": {"nodes": {"embedding": 6}}},
            (),
            ALWAYS - {"model.hidden"} | {"model.input_dropout", "train.embedding_penalty"},
        ),
    ],
)
def test_only_what_a_link_model_heeds_is_searched(tmp_path, pool, options, held, keys):
    assert set(prepared(write_link_job(tmp_path, **options), pool, held)[0].dimensions) == keys


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_link_job, LIGHT),
        (write_link_job, TRIPLES),
        (write_link_job, {"edge_features": True, "model": {"type": "gat"}}),
        (write_link_job, {"model": {"type": "auto"}}),
        (write_link_job, {"features": False, "model": {"type": "auto", "link_head": "dot"}}),
        (write_edge_job, {"model": {"type": "sage"}}),
        (write_edge_job, {"labels": "number", "model": {"type": "auto"}}),
    ],
)
def test_a_run_accepts_every_draw_and_has_the_model_that_was_priced(tmp_path, pool, write, options):
    (space, graph, own), trials = prepared(write(tmp_path, **options), pool), []
    for number in range(1, 7):
        trials.append(Trial(number, next_settings(space, trials, lambda settings: True)))
        job = space.job_with(trials[-1].settings)
        model_card.check_trainable(job, graph)
        card, priced = model_card.draft_card(job, graph, pool), trial_card(own, graph, job)
        assert (card.target, card.inputs, card.settings) == (priced.target, priced.inputs, priced.settings)
    assert space.job_with(trials[0].settings) == space.job


@pytest.mark.parametrize(
    ("write", "options", "space", "message"),
    [
        (write_link_job, TRIPLES, {"model.link_head": ["dot"]}, "holds 'dot'.*as the edges have relations"),
        (write_link_job, TRIPLES, {"model.hidden": [8, 9]}, "holds 9.*even"),
        (write_link_job, TRIPLES, {"train.temperature": [0.2, 0.3]}, "no trial has model.link_head: cosine"),
        (write_edge_job, {}, {"train.negatives": [4, 8]}, "holds 4.*has no use for it"),
    ],
)
def test_values_that_do_not_suit_the_task_or_the_graph_are_refused(tmp_path, pool, write, options, space, message):
    with pytest.raises(InputError, match=message):
        prepared(write(tmp_path, **options, tune={"space": space}), pool)
