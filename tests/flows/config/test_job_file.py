from pathlib import Path

import pytest

from halograph.flows.config.job_file import load_job, load_site
from halograph.flows.config.settings_file import parse_overrides
from halograph.flows.run.request import assignments
from halograph.storage.errors import InputError

EDGES = "data:\n  edges: {path: edges.csv}\n"
EVERY_DOCUMENTED_KEY = """\
name: cora
task: node_classification
data:
  edges: {path: edges.parquet, src: src, dst: dst, undirected: false}
  nodes: {path: nodes.parquet, id: id, features: [features], label: label, split: split}
  normalize: row
  dangling: error
reorder: auto
mapping: {strategy: auto, migration: auto}
cache: {policy: auto, size: 20%}
model: {type: gcn, layers: 2, hidden: 16, heads: 1, dropout: 0.5}
train: {mode: full, epochs: 200, lr: 0.01, weight_decay: 5e-4, seed: 0, backend: native, precision: float32}
predict: {embeddings: false}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, date=None, encoding="utf-8"):
        (tmp_path / "my job.v2.yaml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "my job.v2.yaml", parse_overrides(overrides), date)

    return load


def test_paths_are_relative_to_the_file_and_scientific_notation_is_a_number(load, tmp_path):
    job = load(EVERY_DOCUMENTED_KEY)
    assert job.data.nodes.path == str(tmp_path / "nodes.parquet")
    assert job.train.weight_decay == 0.0005
    assert job.cache.rows(1000, 40) == 200


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_saved_on_any_system_is_the_same_job(load, encoding, newline):
    text = EVERY_DOCUMENTED_KEY.replace("cora", "café")
    assert load(text.replace("\n", newline), encoding=encoding) == load(text)


def test_no_break_spaces_and_decomposed_accents_change_nothing(load):
    text = EVERY_DOCUMENTED_KEY.replace("cora", "café")
    assert load(text.replace(" ", "\xa0").replace("é", "e\u0301")) == load(text)


def test_only_the_edges_are_needed(load):
    job = load(EDGES + "train:\n")
    assert (job.name, job.data.nodes, job.train.epochs) == ("my job-v2", None, 200)


def test_words_and_ids_that_yaml_would_reinterpret_stay_text(load):
    job = load(EDGES + "name: 007\ntrain: {class_weights: {no: 2, 010: 3}}", "data.edges.src=on")
    assert (job.name, job.train.class_weights, job.data.edges.src) == ("007", {"no": 2, "010": 3}, "on")


def test_overrides_take_yaml_values_and_the_date_fills_paths(load, tmp_path):
    job = load(EDGES, "train.lr=1e-3", "train.fanouts=[5, -1]", "data.edges.path={date}/e.csv", date="2031-05-24")
    assert (job.train.lr, job.fanouts) == (0.001, (5, -1))
    assert job.data.edges.path == str(tmp_path / "2031-05-24" / "e.csv")
    assert load(EDGES, "data.edges.path=s3://bucket/e").data.edges.path == "s3://bucket/e"


def test_python_values_survive_as_overrides():
    values = {"a": 1e-5, "b": [1, -1], "c": None, "d": "{date}/é: #x", "e": {"no": 2.5}, "f": "007", "g": True}
    assert parse_overrides(assignments({**values, "h": Path("/x")})) == {**values, "h": "/x"}


@pytest.mark.parametrize(("size", "rows"), [("0", 0), ("0%", 0), ("2kB", 50), ("1 KiB", 25), ("300%", 1000)])
def test_cache_sizes(load, size, rows):
    assert load(EDGES, f"cache.size={size}").cache.rows(1000, 40) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EDGES + "train: {epohcs: 3}", "Unknown key train.epohcs. Did you mean train.epochs?"),
        (EDGES + "lr: 0.1", "Did you mean train.lr?"),
        (EDGES + "train.lr: 0.1", "Nest the keys"),
        (EDGES + "train: {epochs: many}", "train.epochs is 'many', but must be a valid integer"),
        (EDGES + "train: {epochs: 2.5}", "train.epochs is 2.5"),
        (EDGES + "train: {epochs: true}", "train.epochs is true"),
        (EDGES + "train: {epochs: 0}", "train.epochs is 0, but must be at least 1"),
        (EDGES + "train: {lr: nan}", "train.lr is nan"),
        (EDGES + "train: {mode: mini}", "must be 'full' or 'sampled'"),
        (EDGES + "train: {fanouts: [5, 5, 5]}", "must be 2 long"),
        (EDGES + "train: {fanouts: [5, 0]}", "positive, or -1"),
        (EDGES + "train: fast", "must hold keys"),
        (EDGES + "model: {heads: 4}", "gcn has no attention"),
        (EDGES + "model: {aggr: max}", "only sage and gin"),
        (EDGES + "model: {type: gnn}", "one of gcn, sage"),
        (EDGES + "cache: {size: 20}", "a share such as 20%"),
        (EDGES + "name: a/b", "name is 'a/b'"),
        (EDGES + "name: a\nname: b", "line 4: name is set twice"),
        ("data:\n\tedges: x", "spaces, not tabs"),
        ("data: {edges: {path: {date}/e.csv}}", "in quotes"),
        ("data: {edges: {src: a}}", "data.edges.path is missing"),
        ("", "data is missing"),
        ("- a list", "`key: value` lines"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InputError, match=r"my job\.v2\.yaml") as caught:
        load(text)
    assert message in str(caught.value)


def test_options_beat_the_site_file_which_beats_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///env.db")
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:1/api")
    (tmp_path / "site.yaml").write_text("workspace: shared\nworkers: 4\ntracking_uri: sqlite:///site.db\n")
    site = load_site(tmp_path / "site.yaml", workers=2)
    assert (site.workspace, site.workers) == (str(tmp_path / "shared"), 2)
    assert (site.tracking_uri, site.prefect_url) == ("sqlite:///site.db", "http://127.0.0.1:1/api")
    with pytest.raises(InputError, match="workers is 0"):
        load_site(workers=0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "./mlruns")
    with pytest.raises(InputError, match="must name an MLflow server or database"):
        load_site()


def nested_aliases(levels, form="[{}]"):
    lines = ["a0: &a0 {x: y}"]
    lines += [f"a{at}: &a{at} {form.format(', '.join([f'*a{at - 1}'] * 9))}" for at in range(1, levels + 1)]
    return "name:\n" + "".join(f"  {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested_aliases(30), "aliases expand"),
        (nested_aliases(30, "{{<<: [{}]}}"), "aliases expand"),
        (nested_aliases(4), "must be a valid string"),
        ("name: &me [*me]", "refers to itself"),
        ("name: " + "[" * 600, "too deeply"),
        ("1,2\n" * 200_000, "too much for settings"),
        ("x" * 1000 + ": 1", "Unknown key"),
        (EDGES + "model: {layers: 10000000000}", "model.layers is 10000000000, but must be at most"),
    ],
    ids=lambda value: value[:20],
)
def test_an_oversized_job_file_gets_a_short_refusal(load, text, message):
    with pytest.raises(InputError, match=message) as caught:
        load(text)
    assert len(str(caught.value)) < 1000


def test_aliases_of_ordinary_size_work(load):
    job = load("data:\n  edges: &table {path: g.csv, separator: tab}\n  nodes: {<<: *table, path: n.csv}")
    assert (job.data.nodes.separator, Path(job.data.nodes.path).name) == ("tab", "n.csv")


@pytest.mark.parametrize("archive", ["file://a.zip", "a.zip"])
def test_an_archive_in_a_chain_is_relative_to_the_file(load, tmp_path, archive):
    job = load(EDGES, f"data.edges.path=zip://edges.csv::{archive}")
    assert job.data.edges.path == f"zip://edges.csv::file://{tmp_path}/a.zip"
