"""What `model.type: auto` chooses for typed graphs, and graphs with times."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.model_card import draft_card
from halograph.tasks.train.recipe import settled
from halograph.tasks.train.stage import training_identity
from support.tables import change_table, day, read_table, write_shop, write_table

AUTO = {"model": {"type": "auto"}}
TAG_VECTORS = "data.node_types.tag.embedding"


def drafted(job_file, overrides=None, warm=None):
    """The choices, the card that they lead to, and the name of its checkpoints."""
    job = load_job(job_file, AUTO | (overrides or {}))
    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        job, chosen = settled(job, graph, warm)
        card = draft_card(job, graph, pool, warm)
    return chosen, card, training_identity(job, graph, card, None)


def with_vectors(card):
    return [name for name, has in zip(card.types.nodes, card.inputs.vector_types, strict=True) if has]


def tag_each_item_with_all(job):
    write_table(job, "tagged", {"item_id": np.arange(30).repeat(2), "tag": ["t0", "t1"] * 30})


def test_a_type_without_features_gets_vectors_where_its_nodes_have_many_edges_or_the_target_has_no_features(tmp_path):
    job = write_shop(tmp_path)
    assert with_vectors(drafted(job)[1]) == []
    assert with_vectors(drafted(job, {TAG_VECTORS: 4})[1]) == ["tag"]
    assert with_vectors(drafted(job, {"data.node_types.user.features": []})[1]) == ["tag", "user"]
    tag_each_item_with_all(job)
    assert with_vectors(drafted(job)[1]) == ["tag"]


@pytest.mark.parametrize("timed", [False, True])
def test_a_model_to_start_from_keeps_its_shape_though_the_choices_would_now_differ(tmp_path, timed):
    job = write_shop(tmp_path, timed=timed)
    given = {"model.hidden": 12, "model.layers": 1, "data.degrees": False, "data.node_types.item.embedding": 6}
    earlier = drafted(job, given | {TAG_VECTORS: 0})[1]
    tag_each_item_with_all(job)
    fresh, warm = drafted(job)[1], drafted(job, warm=earlier)[1]
    assert with_vectors(fresh) == ["tag"] and fresh.inputs.degrees and fresh.settings.layers == 2
    assert with_vectors(warm) == ["item"] and (warm.settings, warm.inputs) == (earlier.settings, earlier.inputs)


def test_numbers_that_are_asked_for_long_after_the_last_row_get_a_delay(tmp_path):
    numbers, classes = (
        write_shop(tmp_path / x, task=f"node_{x}", timed=True) for x in ("regression", "classification")
    )
    assert "train.delay" not in drafted(numbers)[0]
    for job in (numbers, classes):
        times = read_table(job, "labels")["time"].to_numpy()
        change_table(job, "labels", time=np.where(times == day(100), day(129), times))
    assert drafted(numbers)[0]["train.delay"] == 30 and "train.delay" not in drafted(classes)[0]
    assert "train.delay" not in drafted(numbers, {"train.delay": 0})[0]
    assert drafted(numbers)[2] != drafted(numbers, {"train.delay": 0})[2]


def test_lists_of_classes_get_a_threshold_and_no_checkpoint_whose_best_epoch_another_chose(tmp_path):
    job = write_shop(tmp_path)
    assert "predict.threshold" not in drafted(job)[0]
    change_table(job, "users", label=[["ant", "bee"][: 1 + user % 2] for user in range(60)])
    (chosen, card, name), (left, own, other_name) = drafted(job), drafted(job, {"predict.threshold": 0.6})
    assert chosen["predict.threshold"] == card.target.fitted["threshold"] == 0.35
    assert "predict.threshold" not in left and own.target.fitted["threshold"] == 0.6
    assert name != other_name
