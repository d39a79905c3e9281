import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError

LINKS, EDGES, NODES = "link_prediction", "edge_classification", "node_classification"


def load(folder, task, settings):
    (folder / "job.yaml").write_text(f"task: {task}\ndata: {{edges: {{path: no-such-file.csv}}}}")
    return load_job(folder / "job.yaml", settings)


@pytest.mark.parametrize(
    ("task", "key", "value"),
    [
        (NODES, "data.edges.label", "fraud"),
        (NODES, "model.type", "lightgcn"),
        (NODES, "train.edge_share", 0.5),
        (EDGES, "predict.top_k", 5),
        (EDGES, "target.negatives", "pairs.csv"),
        (EDGES, "train.negatives", 5),
        (LINKS, "data.edges.label", "fraud"),
        (LINKS, "train.temperature", 0.2),
        (LINKS, "model.length_power", 0.5),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_before_the_data_is_looked_for(tmp_path, task, key, value):
    with pytest.raises(InputError, match=f"job.yaml: {key} is "):
        load(tmp_path, task, {key: value})


@pytest.mark.parametrize("model", [{"link_head": "cosine"}, {"type": "auto"}])
def test_a_temperature_is_for_a_head_that_may_be_cosine(tmp_path, model):
    assert load(tmp_path, LINKS, {"model": model, "train.temperature": 0.2}).train.temperature == 0.2
