import datetime
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml

from benchmarks import planted_cause
from halograph.flows.reports.explanation import print_explanation
from halograph.flows.reports.explanation_picture import save_picture
from halograph.storage.errors import InputError, RunError
from halograph.storage.quoting import for_json
from halograph.tasks.few_nodes.explain import explain
from halograph.tasks.few_nodes.ids import find_nodes
from halograph.trainer.device import HOST
from halograph.trainer.local import attribution
from halograph.trainer.local.neighbourhoods import Neighbourhoods
from halograph.trainer.model.model import Model
from support.few_nodes import train
from support.ingesting import edges_of
from support.jobs import change_nodes, write_job

MODERN = {"type": "sage", "projection": True, "head": True, "label_inputs": True, "residual": True, "layer_norm": True}


def row_of(trained, node_id):
    return next(row for row in trained.predictions.to_pylist() if row["id"] == node_id)


def assert_adds_up(explanation, within=0.03):
    change = explanation.score - explanation.reference_score
    assert abs(explanation.totals.unexplained) < within * abs(change)
    parts = [*explanation.features, *explanation.neighbours, *(x for x in explanation.causes if x.kind == "labels")]
    assert sum(cause.effect for cause in parts) + explanation.totals.unexplained == pytest.approx(change, rel=1e-4)
    assert sum(x.effect for x in explanation.neighbour_features) == pytest.approx(explanation.totals.neighbours)


def test_integrated_gradients_of_a_known_function():
    starts, ends = [torch.zeros(3), torch.ones(1)], [torch.tensor([2.0, 3.0, 5.0]), torch.tensor([4.0])]
    first, (of_x, of_y) = attribution.integrated_gradients(lambda x, y: x[0] * x[1] + y[0] ** 3, starts, ends)
    assert first == 1 and [*of_x.tolist(), *of_y.tolist()] == pytest.approx([3, 3, 0, 63])
    with pytest.raises(RunError, match="not finite"):
        attribution.integrated_gradients(lambda x, y: (x[0] - 1).sqrt(), starts, ends)


def test_a_planted_cause_comes_first(tmp_path):
    planted = planted_cause.write_tables(tmp_path)
    data = {"edges": {"path": "edges.csv"}, "nodes": {"path": "nodes.csv"}, "normalize": "standard"}
    model = {"type": "sage", "hidden": 16, "aggr": "sum", "dropout": 0}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"data": data, "model": model, "train": {"epochs": 60}}))
    trained = train(tmp_path / "job.yaml")
    for cause in planted.values():
        found = explain(trained.graph, trained.model, cause.explained)
        assert cause.rank_in(found.to_json()) == 1
        assert found.explained_class == "fraud" and found.causes[0].effect > 0 and found.causes[0].value >= 8
        against = explain(trained.graph, trained.model, cause.explained, "honest")
        assert against.causes[0] == replace(found.causes[0], effect=pytest.approx(-found.causes[0].effect, rel=1e-3))
    assert found.neighbour_features[0].column == "chargebacks" and found.causes[0].hops == 1


@pytest.mark.parametrize("labels", ["class", "list", "number"])
def test_each_task_is_explained_in_its_own_units_with_the_labels_share(tmp_path, capsys, labels):
    trained = train(
        write_job(tmp_path, labels=labels, model=MODERN, train={"epochs": 5}, predict={"columns": ["label", "split"]})
    )
    found, row = explain(trained.graph, trained.model, "n100", top=1000), row_of(trained, "n100")
    assert_adds_up(found)
    sizes = [abs(cause.effect) for cause in found.causes]
    assert sizes == sorted(sizes, reverse=True)

    edges = edges_of(trained.graph)
    direct = {src for src, dst in edges if dst == "n100"} - {"n100"}
    second = {src for src, dst in edges if dst in direct} - direct - {"n100"}
    assert {x.id: x.hops for x in found.neighbours} == dict.fromkeys(direct, 1) | dict.fromkeys(second, 2)
    known = [x["label"] for x in trained.predictions.to_pylist() if x["id"] in direct and x["split"] == "train"]
    [of_labels] = [cause for cause in found.causes if cause.kind == "labels"]
    assert found.labelled_neighbours == len(known) > 0 and of_labels.effect == found.totals.labels != 0
    if labels == "number":
        assert found.score == pytest.approx(row["prediction"], abs=0.01) and found.explained_class is None
        assert of_labels.value == pytest.approx(np.mean(known), abs=0.01)
        with pytest.raises(InputError, match="has no classes"):
            explain(trained.graph, trained.model, "n100", "ant")
    else:
        assert found.score == pytest.approx(max(row["probabilities"]), abs=1e-5)
        assert of_labels.value == pytest.approx(np.mean([found.explained_class in label for label in known]))
        with pytest.raises(InputError, match="--class is 'elk', but the model's classes are 'ant', 'bee'"):
            explain(trained.graph, trained.model, "n100", "elk")
    print_explanation(found, "tiny version 1", "picture.png")
    assert f"{len(known)} labelled next to it" in capsys.readouterr().out


def test_a_hub_is_explained_on_a_bounded_sample_and_still_has_its_exact_score(tmp_path, monkeypatch):
    trained = train(write_job(tmp_path, weighted=True))
    whole = explain(trained.graph, trained.model, "n3", top=1000)
    assert not whole.sampled and whole.neighbourhood > 150 and whole.totals.labels is None
    assert_adds_up(whole)
    monkeypatch.setattr(attribution, "MOST_NODE_VALUES", 100 * 12)
    monkeypatch.setattr(attribution, "MOST_EDGE_VALUES", 120 * 64)
    [hub], around = find_nodes(trained.graph, ["n3"]), Neighbourhoods(trained.graph)
    blocks = attribution.bounded_blocks(Model.load(trained.model, HOST), around, hub)
    assert len(blocks[0].nodes) <= 100 and all(len(block.sources) <= 120 for block in blocks)
    part = explain(trained.graph, trained.model, "n3")
    assert part.sampled and part.score == whole.score and part == explain(trained.graph, trained.model, "n3")


def test_each_kind_of_column_has_its_name_and_value_and_an_isolated_node_has_only_those(tmp_path):
    random, job = np.random.default_rng(0), write_job(tmp_path, train={"precision": "bfloat16", "epochs": 2})
    change_nodes(
        job,
        features=list(random.normal(size=(240, 2)).round(2)),
        bio=[f"likes {random.choice(['tea', 'rum'])} a lot" for _ in range(240)],
        joined=[datetime.date(2030, 1, 1) + datetime.timedelta(day) for day in range(240)],
        gappy=pa.array(np.arange(240.0), mask=np.arange(240) % 5 == 4),
        **{"$ 市": [f"_town {at % 3}" for at in range(240)], "visits": np.arange(240) * 3},
    )
    settings = {"data.normalize": "piecewise", "data.fill": "mean", "data.degrees": True, "data.nodes.text": ["bio"]}
    settings["data.nodes.features"] = ["features", "joined", "gappy", "$ 市", "visits"]
    trained = train(job, settings)
    found = explain(trained.graph, trained.model, "n239", top=1000)
    pair = np.random.default_rng(0).normal(size=(240, 2)).round(2)[239]
    assert {cause.column: cause.value for cause in found.causes} == {
        **{"features[0]": pair[0], "features[1]": pair[1], "bio": None, "joined": "2030-08-28", "gappy": None},
        **{"$ 市": "_town 2", "visits": 717, "(in-degree)": 0, "(out-degree)": 0},
    }
    of_hub = {cause.column: cause.value for cause in explain(trained.graph, trained.model, "n3", top=1000).features}
    assert of_hub["(in-degree)"] == sum(dst == "n3" for _, dst in edges_of(trained.graph))
    assert found.neighbours == found.neighbour_features == [] and found.neighbourhood == 0
    assert '"class": ' in for_json(found.to_json())
    save_picture(found, tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
