"""Job files with types and times."""

import pytest
import yaml

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.settings.graph_types import GraphTypes

SHOP = """
data:
  node_types:
    user: {path: "users/{date}.csv", id: user_id}
    order: {path: orders.csv, references: {user_id: user, 3: shop}}
  edge_types:
    follows: {path: follows.csv, src_type: user, dst_type: user}
target: {type: user}
"""
PLAIN = "data: {edges: {path: e.csv}, nodes: {path: n.csv}}"
TIMED = {"data.node_types.order.time": "at"}
USER, ORDER, FOLLOWS = "data.node_types.user", "data.node_types.order", "data.edge_types.follows"
LIKES = "data.edge_types.likes"
OF_LIKES = {"path": "l.csv", "src": "a", "dst": "b", "src_type": "user", "dst_type": "shop"}


@pytest.fixture
def load(tmp_path):
    def loaded(overrides=None, text=SHOP):
        (tmp_path / "job.yaml").write_text(text)
        return load_job(tmp_path / "job.yaml", overrides, "2031-05-24")

    return loaded


def test_types_take_paths_dates_and_overrides(load, tmp_path):
    job = load({f"{ORDER}.features": "amount", f"{USER}.embedding": 8, "data.node_types.shop.embedding": 16})
    assert job.data.node_types["user"].path == str(tmp_path / "users/2031-05-24.csv")
    assert job.data.node_types["order"].references == {"user_id": "user", "3": "shop"}
    assert (job.data.node_types["order"].features, job.vector_width, load().vector_width) == ("amount", 16, None)
    assert not load({FOLLOWS: None}).data.edge_types
    assert load(TIMED | {"predict.as_of": "{date}"}).predict.as_of == "2031-05-24"


def test_types_and_times_change_the_defaults_but_nothing_given(load):
    def chosen(*given):
        job = load(*given)
        return job.model.type, job.train.mode

    assert chosen({"model.aggr": "sum"}) == ("sage", "full")
    assert chosen(TIMED) == chosen({"data.edges.time": "at"}, PLAIN) == ("sage", "sampled")
    assert chosen(TIMED | {"model.type": "gat", "train.mode": "full"}) == ("gat", "full")
    assert chosen({"task": "link_prediction", "data.edges.split_time": "at"}, PLAIN) == ("gcn", "full")
    assert chosen(TIMED | {"model.type": "auto"}) == ("auto", "sampled")
    assert "train.mode" not in load(TIMED | {"model.type": "auto"}).given


@pytest.mark.parametrize("task", ["node_classification", "link_prediction"])
@pytest.mark.parametrize("model", [{}, {"type": "auto"}])
def test_one_type_of_each_is_the_plain_job(load, task, model):
    nodes, edges = {"path": "n.csv", "embedding": 4}, {"path": "e.csv", "src": "a"}
    types = {"node_types": {"page": nodes}, "edge_types": {"cites": edges | {"src_type": "page", "dst_type": "page"}}}
    of_nodes = task == "node_classification"
    plain = {"nodes": nodes, "edges": edges | ({"undirected": True} if of_nodes else {})}
    typed = {"task": task, "model": model, "data": types, "target": {"type": "page" if of_nodes else "cites"}}
    expected = load(text=yaml.safe_dump({"task": task, "model": model, "data": plain}))
    assert load(text=yaml.safe_dump(typed)) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({f"{USER}.idd": "x"}, f"Unknown key {USER}.idd. Did you mean {USER}.id?"),
        ({f"{USER}.skip_rows": "many"}, f"{USER}.skip_rows is 'many', but must be"),
        ({f"{USER}.separator": "::"}, f"{USER}.separator is '::'"),
        ({f"{USER}.path": None}, f"{USER}.path is missing"),
        ({f"{ORDER}.references": ["user"]}, f"{ORDER}.references is ['user'], but must be a map"),
        ({"data.edge_types.likes.path": "l.csv"}, "data.edge_types.likes.src_type is missing"),
        ({"data.node_types": ["user"]}, "data.node_types must hold names"),
        ({"data.node_types": {"path": "users.csv"}}, "data.node_types must hold names"),
        ({USER: "users.csv"}, f"{USER} is 'users.csv', but must hold keys"),
        ({"data.nodes.path": "n.csv"}, "Move data.nodes under data.node_types"),
        ({f"{FOLLOWS}.dst_type": "Users"}, f"{FOLLOWS}.dst_type is 'Users', which is not among data.node_types. Did"),
        ({f"{FOLLOWS}.dst_type": "\uff55\uff53\uff45\uff52"}, "Did you mean user?"),  # in full-width letters
        ({f"{FOLLOWS}.dst_type": "a.b"}, "a type's name has letters"),
        ({"data.node_types.tag": None}, "data.node_types.tag has no table, and no edge type"),
        ({FOLLOWS: None, f"{ORDER}.references": None}, "Nothing joins the tables"),
        ({"target": None}, "target.type is missing"),
        ({"target.type": "usr"}, "must be a node type. Did you mean user?"),
        ({"target.type": "follows"}, "To learn from follows, set task to link_prediction"),
        ({"task": "link_prediction", "target.type": "order"}, "list its table there too"),
        ({"target": None, f"{USER}.label": "a", f"{ORDER}.label": "b"}, "target.type is missing"),
        ({"target": {"path": "t.csv", "id": "id"}, f"{USER}.id": "id"}, "target.type is missing"),
        ({"target.label": "churned"}, "is named beside that table's path"),
        ({"task": "link_prediction"}, "must be one of data.edge_types"),
        ({f"{USER}.time": "a", f"{USER}.split_time": "b"}, f"{USER}.time and {USER}.split_time are both set"),
        ({f"{ORDER}.label": "late"}, f"{ORDER}.label is set, but what is learned is user"),
        ({f"{FOLLOWS}.split": "fold"}, f"{FOLLOWS}.split is set"),
        ({f"{USER}.label": "x", "target.path": "t.csv"}, f"{USER}.label is set, but the examples come from target"),
        ({"task": "link_prediction", "target": None, f"{FOLLOWS}.label": "x"}, f"{FOLLOWS}.label is set, but links"),
        ({"predict.as_of": "2024-01-01"}, "no table of the graph has a `time`"),
        ({"target.val_from": "2024-01-01"}, "target.val_from is set, but no table"),
        (TIMED | {"target.test_from": 5, f"{USER}.split": "fold"}, "target.test_from decides the split"),
        (TIMED | {"task": "edge_regression", "target": None, "predict.as_of": 5}, "scored at its own time"),
    ],
)
def test_a_mistake_is_laid_at_the_key_that_the_user_wrote(load, overrides, expected):
    with pytest.raises(InputError) as raised:
        load(overrides)
    assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({f"{ORDER}.label": "late"}, "order"),
        ({"target": {"path": "t.csv", "id": "user_id"}}, "user"),
        ({"task": "edge_regression", LIKES: {**OF_LIKES, "label": "stars"}}, "likes"),
        ({"task": "edge_regression", LIKES: OF_LIKES, "target": {"path": "t.csv", "src": "a", "dst": "b"}}, "likes"),
    ],
)
def test_the_only_type_that_fits_is_learned(load, overrides, expected):
    job = load({"target": None} | overrides)
    assert GraphTypes.of(job.data).learned(job.target, of_nodes="task" not in overrides) == expected


def test_the_date_needs_no_quotes(load):
    assert load(TIMED, SHOP + "predict:\n  as_of: {date}").predict.as_of == "2031-05-24"


def test_a_plain_job_has_no_target_type(load):
    with pytest.raises(InputError, match=r"target\.type is set, but the job has no data\.node_types"):
        load({"target.type": "user"}, PLAIN)
