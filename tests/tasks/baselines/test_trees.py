"""The baselines' trees: what they learn, what never reaches them, and when they are fitted again."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from sklearn.metrics import mean_absolute_error
from threadpoolctl import threadpool_limits

from halograph.flows.config.job_file import load_job
from halograph.flows.steps.baselines import baselines
from halograph.storage.graph import TEST, TRAIN, StoredGraph
from halograph.storage.stages import StageStore
from halograph.storage.topology import Topology
from halograph.tasks.baselines import neighbours, table, trees
from halograph.tasks.baselines.sampling import Limits
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.model_card import draft_card
from halograph.trainer import boosting
from halograph.trainer.objectives import objective_of
from support.jobs import change_nodes, write_job

LIMITS = Limits(rows=1000, text_width=100)
BOTH = ["trees", "trees_with_neighbours"]


@pytest.fixture(autouse=True)
def few_quick_rounds(monkeypatch):
    monkeypatch.setattr(boosting, "MOST_ROUNDS", boosting.FEWEST_ROUNDS)
    monkeypatch.setattr(boosting, "ROUNDS_WITHOUT_VALIDATION", boosting.FEWEST_ROUNDS)
    with threadpool_limits(1):
        yield


def prepared(job_file, overrides=None):
    job = load_job(job_file, overrides)
    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        return graph, objective_of(draft_card(job, graph, pool).target)


def step(job_file, overrides=None):
    """The step's metrics, its stage if it had one, and its warnings."""
    graph, objective = prepared(job_file, overrides)
    stages, warnings = [], []

    def stage(name, work):
        stages.append(work())
        return stages[0]

    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        monitor, cluster = SimpleNamespace(stage=stage, warn=warnings.append), SimpleNamespace(pool=pool)
        run = SimpleNamespace(job=load_job(job_file, overrides), store=store, cluster=cluster, monitor=monitor)
        found = baselines(run, graph, objective.target)
    return SimpleNamespace(found=found, stage=stages[0] if stages else None, warnings=warnings)


def outputs(job_file, overrides=None, limits=LIMITS):
    """By (baseline, split), for the split's nodes in the graph's order."""
    chunks = {}
    for name, split, _, rows in trees.held_out_outputs(*prepared(job_file, overrides), limits, job_file.parent):
        chunks.setdefault((name, split), []).append(rows)
    return {key: np.concatenate(rows) for key, rows in chunks.items()}


def nodes_of(job_file):
    return pq.read_table(job_file.with_name("nodes.parquet")).to_pylist()


def with_words(job_file, width=600):
    """Sparse features in which each class has a hundred words of its own, each too rare to learn from alone."""
    random, nodes = np.random.default_rng(0), nodes_of(job_file)
    words = (random.random((len(nodes), width)) < 0.02).astype(np.float32)
    for row, node in zip(words, nodes, strict=True):
        row[100 * ["ant", "bee", "cat", None].index(node["label"]) + random.integers(100, size=8)] = 1
    change_nodes(job_file, features=list(words))
    return job_file


@pytest.mark.parametrize(
    ("labels", "metric", "alone", "gain"),
    [("class", "accuracy", 0.45, 0.1), ("list", "micro_f1", 0.55, 0.05), ("number", "r2", 0.05, 0.3)],
)
def test_trees_learn_every_task_and_neighbours_help(tmp_path, labels, metric, alone, gain):
    made = step(write_job(tmp_path, nodes=600, labels=labels))
    assert (list(made.found), made.warnings) == (BOTH, [])
    without, with_neighbours = (made.found[name].test[metric] for name in BOTH)
    assert without > alone and with_neighbours > without + gain


def test_metrics_are_of_all_held_out_nodes_however_they_are_sampled_and_cut(tmp_path, monkeypatch):
    job, limits = write_job(tmp_path, labels="number", train={"loss": "l1"}), Limits(rows=50, text_width=100)
    graph, objective = prepared(job)
    predicted = objective.columns(outputs(job, limits=limits)["trees_with_neighbours", "test"])["prediction"]
    expected = mean_absolute_error(graph.labels()[graph.splits() == TEST], predicted)
    monkeypatch.setattr(trees, "ROWS_AT_ONCE", 25)
    monkeypatch.setattr(neighbours, "EDGES_AT_ONCE", 40)
    monkeypatch.setattr(table, "VALUES_AT_ONCE", 100)
    found = trees.evaluate(graph, objective, limits, tmp_path)
    assert found["trees_with_neighbours"]["test"]["mae"] == pytest.approx(expected)


def test_a_row_has_the_training_labels_of_its_neighbours_and_never_its_own():
    # Node 0 hears from itself and all others, node 1 from itself alone, and node 2 from node 0. Node 3 is held out.
    weights = np.array([9, 1, 3, 4, 1, 1], np.float32)
    topology = Topology(np.array([0, 4, 5, 6, 6]), np.array([0, 1, 2, 3, 1, 0], np.int32), weights)
    labels, known = sparse.csr_array(np.array([[100], [4], [8], [0]], np.float32)), np.arange(4) < 3
    features = np.array([[50], [8], [16], [2]], np.float32)
    rows = neighbours.Neighbourhoods(topology, np.arange(4), features, labels, known).rows(np.arange(4))
    nothing = [np.nan, np.nan]
    np.testing.assert_allclose(  # in-degree, out-degree, known labels, their mean, and the mean feature
        rows[:, [0, 1, 2, 3, 5]], [[4, 2, 2, 7, 8], [1, 2, 0, *nothing], [1, 1, 1, 100, 50], [0, 1, 0, *nothing]]
    )


def test_a_second_hop_follows_unless_the_graph_is_too_large(monkeypatch):
    chain = Topology(np.array([0, 0, 1, 2]), np.array([0, 1], np.int32))  # 0 -> 1 -> 2
    values, nobody = np.float32([[7], [8], [9]]), np.zeros(3, bool)

    def last_row():
        around = neighbours.Neighbourhoods(chain, np.arange(3), values, sparse.csr_array((3, 1)), nobody)
        return around.rows(np.array([2]))[0, 4:].tolist()

    assert last_row() == pytest.approx([np.log(2), 8, 0, 7])
    monkeypatch.setattr(neighbours, "SECOND_HOP_WORK", 3)
    assert last_row() == pytest.approx([np.log(2), 8])


def test_a_hub_has_a_sample_of_its_neighbours_features_and_all_their_labels():
    count = 20 * neighbours.SAMPLED_NEIGHBOURS
    topology = Topology(np.append(0, np.full(count, count)), np.arange(count, dtype=np.int32))
    values = np.linspace(0, 1, count, dtype=np.float32)[:, None]
    around = neighbours.Neighbourhoods(topology, np.arange(count), values, sparse.csr_array(values), values[:, 0] >= 0)
    [(known, label, _, feature)] = around.rows(np.array([0]))[:, 2:6]
    assert (known, label) == (count - 1, pytest.approx(values[1:].mean()))
    assert 1e-4 < abs(feature - label) < 0.06


def test_a_training_label_reaches_no_input_of_its_own_node_through_the_linear_model(tmp_path, monkeypatch):
    job, seen = with_words(write_job(tmp_path)), []
    monkeypatch.setattr("halograph.tasks.baselines.summary.SELECTED", 0)  # which inputs are kept depends on all labels
    graph, objective = prepared(job)

    def fit_trees(training, validation, trees):
        seen.append(training)
        return lambda inputs, guesses: guesses

    objective.fit_trees, labels = fit_trees, graph.labels()
    topology = graph.topology()
    looped = [
        n for n in np.flatnonzero(graph.splits() == TRAIN) if n in topology.sources[slice(*topology.offsets[n : n + 2])]
    ]
    for label in (0, 1):
        labels[looped[0]] = label
        objective.labels = lambda graph: labels
        list(trees.held_out_outputs(graph, objective, LIMITS, tmp_path))
    for before, after in zip(seen[:2], seen[2:], strict=True):
        own = before.labels != after.labels
        assert own.sum() == 1 and not np.allclose(before.inputs, after.inputs, equal_nan=True)
        np.testing.assert_allclose(before.inputs[own], after.inputs[own], atol=1e-6)


@pytest.mark.parametrize("labels", ["class", "list", "number"])
def test_test_labels_change_no_output(tmp_path, labels):
    job = write_job(tmp_path, labels=labels)
    job = with_words(job) if labels == "class" else job
    before, nodes = outputs(job), nodes_of(job)
    one = next(node["label"] for node in nodes if node["label"] is not None)
    change_nodes(job, label=[one if x["split"] == "test" and x["label"] is not None else x["label"] for x in nodes])
    np.testing.assert_equal(outputs(job), before)
    assert len(before) == 4


def test_validation_labels_only_say_when_to_stop(tmp_path, monkeypatch):
    job = write_job(tmp_path, classes=2)
    boost = boosting._boost
    nothing = boosting.Examples(np.zeros((0, 0)), np.zeros(0))
    monkeypatch.setattr(boosting, "_boost", lambda kind, training, _, rounds: boost(kind, training, nothing, rounds))
    before = outputs(job)
    change_nodes(job, label=[x["label"] and ("ant" if x["split"] == "val" else x["label"]) for x in nodes_of(job)])
    np.testing.assert_equal(outputs(job), before)


def test_shuffled_labels_score_at_chance(tmp_path):
    job = with_words(write_job(tmp_path, nodes=600, classes=2))
    change_nodes(job, label=np.random.default_rng(0).permutation([node["label"] or "ant" for node in nodes_of(job)]))
    assert [abs(x.test["roc_auc"] - 0.5) < 0.13 for x in step(job).found.values()] == [True, True]


@pytest.mark.parametrize("most_values", [table.SUMMARY_VALUES, 4000])
def test_wide_sparse_inputs_are_learned(tmp_path, monkeypatch, most_values):
    monkeypatch.setattr(table, "SUMMARY_VALUES", most_values)
    assert step(with_words(write_job(tmp_path, nodes=600))).found["trees"].test["accuracy"] > 0.9


@pytest.mark.parametrize("labels", ["class", "list"])
def test_classes_beyond_the_limit_go_by_neighbours_and_unseen_ones_stay_possible(tmp_path, monkeypatch, labels):
    for module in (boosting, trees):
        monkeypatch.setattr(module, "MOST_CLASSES", 1)
    job = write_job(tmp_path, nodes=600, labels=labels)
    nodes = nodes_of(job)
    # Each of the three communities is a class, and a few held-out nodes have a fourth.
    names = ["new" if x["split"] != "train" and n % 40 == 0 else f"c{n // 200}" for n, x in enumerate(nodes)]
    change_nodes(job, label=names if labels == "class" else [[name, "all"] for name in names])
    without, with_neighbours = (found.test for found in step(job).found.values())
    assert with_neighbours["macro_f1"] > 0.62 and with_neighbours["loss"] < without["loss"] < np.inf


def test_without_features_there_are_only_trees_with_neighbours(tmp_path):
    assert list(step(write_job(tmp_path, classes=2), {"data.nodes.features": []}).found) == BOTH[1:]


@pytest.mark.parametrize("shares", [[0.7, 0, 0.3], [0.01, 0.69, 0.3]])
def test_trees_do_without_validation_nodes_or_with_a_few_to_train_on(tmp_path, shares):
    made = step(with_words(write_job(tmp_path)), {"data.nodes.split": None, "data.nodes.split_shares": shares})
    assert made.warnings == [] and made.found["trees"].test and bool(made.found["trees"].val) == bool(shares[1])


def test_the_stage_stands_whatever_the_model_until_the_data_changes(tmp_path):
    job = write_job(tmp_path, classes=2)
    first = step(job)
    model = {"model.type": "sage", "train.seed": 5, "train.class_weights": "balanced", "predict.threshold": "f1"}
    again = step(job, {**model, "data.normalize": "standard"})
    assert (first.stage.reused, again.stage.reused, again.found) == (False, True, first.found)
    assert [path.name for path in first.stage.folder.iterdir()] == ["manifest.json"]
    assert not step(job, {"data.nodes.split": None}).stage.reused


def test_degrees_are_no_part_of_the_table_alone(tmp_path):
    job = write_job(tmp_path, classes=2)
    np.testing.assert_equal(outputs(job, {"data.degrees": True}), outputs(job))


def test_a_job_can_turn_them_off(tmp_path):
    assert vars(step(write_job(tmp_path), {"baselines.trees": False})) == {"found": {}, "stage": None, "warnings": []}


def test_a_worker_too_small_for_them_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("halograph.tasks.map.limits.memory_limit", lambda: 1000)
    made = step(write_job(tmp_path))
    [warning] = made.warnings
    assert made.found == {} and "of memory" in warning and "baselines.trees" in warning
