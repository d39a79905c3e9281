"""Small jobs on links and edges, on disk."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

COMMUNITIES = 6
CHANNELS = ("card", "cash", "wire")
HUB = 3


def write_link_job(
    folder,
    *,
    nodes=120,
    seed=0,
    features=True,
    two_sided=False,
    relations=0,
    undirected=True,
    edge_features=False,
    random=False,
    **sections,
):
    """Links within communities, or anywhere with `random`: a hub, repeats, reverses, a self loop and a `split` column.

    Node i is called `n{i}`, and the last has no link. With `two_sided`, links run from even to odd nodes, and so have
    no reverse and no loop. `relations` are called `r0` and so on; some pairs have two. The edge features are `amount`
    and `channel`. Without `features`, the node table has ids alone.
    """
    draw = np.random.default_rng(seed)
    src, dst = _pairs(draw, nodes, share_near=0 if random else 0.95)
    if two_sided:
        src, dst = src & ~1, np.where((dst | 1) >= nodes - 1, 1, dst | 1)
    src[:20] = src[:20] if random else HUB - two_sided
    split = draw.choice(["train", "val", "test"], (nodes, nodes), p=[0.8, 0.1, 0.1])
    # The last rows repeat earlier ones, half of them reversed, and in whatever split.
    again = draw.choice(len(src), 20, replace=False)
    turned = (np.arange(20) % 2 == 1) & (not two_sided)
    loop = [] if two_sided else [5]
    first, second = np.where(turned, dst[again], src[again]), np.where(turned, src[again], dst[again])
    split = [*split[np.minimum(src, dst), np.maximum(src, dst)], *["train"] * (20 + len(loop))]
    src, dst = np.array([*src, *first, *loop]), np.array([*dst, *second, *loop])

    columns, keys = {"split": split}, {"undirected": undirected}
    if relations:
        told = np.where(draw.random(len(src)) < 0.9, _community(src, nodes), draw.integers(relations, size=len(src)))
        told[-21:] = draw.integers(relations, size=21)
        columns["relation"], keys["relation"] = [f"r{number % relations}" for number in told], "relation"
    if edge_features:
        columns |= _edge_features(draw, len(src))
        keys["features"] = ["amount", "channel"]
    _write_tables(folder, draw, nodes, src, dst, columns, features)
    return _write_job(folder, "link_prediction", keys, sections)


def write_edge_job(folder, *, nodes=120, seed=0, labels="class", features=True, edge_features=True, **sections):
    """Rows with a `label` that depends on both ends and on `amount`, a `split` column, parallel edges and self loops.

    `labels` is `class` (`fraud` or `ok`), `list`, or `number`, which makes the task regression. Every 17th row has no
    label. Node i is called `n{i}`, and the last has no edge. Without `edge_features` the job does not name `amount` and
    `channel`, and the label depends on the ends alone.
    """
    draw = np.random.default_rng(seed)
    src, dst = _pairs(draw, nodes, share_near=0.5)
    dst[:20] = HUB
    again = draw.choice(len(src), 40, replace=False)
    src, dst = (
        np.array([*src, *src[again[:30]], *dst[again[30:]], 5]),
        np.array([*dst, *dst[again[:30]], *src[again[30:]], 5]),
    )
    columns = _edge_features(draw, len(src))
    sender, receiver = _community(src, nodes) % 2 - 0.5, _community(dst, nodes) % 3 - 1.0
    risk = 2 * sender + receiver + edge_features * columns["amount"] + 0.1 * draw.normal(size=len(src))
    values = {
        "class": np.where(risk > 0.5, "fraud", "ok"),
        "list": [["fraud"] * int(r > 0.5) + ["abroad"] * int(d > 0) for r, d in zip(risk, receiver, strict=True)],
        "number": 1000 + 50 * risk,
    }
    columns["label"] = pa.array(values[labels], mask=np.arange(len(src)) % 17 == 0)
    columns["split"] = draw.choice(["train", "val", "test"], len(src), p=[0.6, 0.2, 0.2])
    _write_tables(folder, draw, nodes, src, dst, columns, features)
    task = "edge_regression" if labels == "number" else "edge_classification"
    return _write_job(folder, task, {"features": ["amount", "channel"]} if edge_features else {}, sections)


def change_edges(job_file, **columns):
    """Replace or add columns of the edge table, or with None remove them."""
    path = job_file.with_name("edges.parquet")
    table = pq.read_table(path)
    changed = {name: table[name] for name in table.column_names} | columns
    pq.write_table(pa.table({name: values for name, values in changed.items() if values is not None}), path)


def _community(node, nodes):
    return node * COMMUNITIES // nodes


def _pairs(draw, nodes, share_near):
    src, anywhere = draw.integers(nodes - 1, size=(2, nodes * 6))
    size = nodes / COMMUNITIES
    near = np.minimum(((_community(src, nodes) + draw.random(len(src))) * size).astype(int), nodes - 2)
    dst = np.where(draw.random(len(src)) < share_near, near, anywhere)
    return src[src != dst], dst[src != dst]


def _edge_features(draw, rows):
    return {"amount": draw.normal(size=rows), "channel": draw.choice(CHANNELS, rows)}


def _write_tables(folder, draw, nodes, src, dst, columns, features):
    folder.mkdir(parents=True, exist_ok=True)
    ids = pa.array([f"n{number}" for number in range(nodes)])
    pq.write_table(pa.table({"src": ids.take(src), "dst": ids.take(dst), **columns}), folder / "edges.parquet")
    values = 0.3 * draw.normal(size=(nodes, 12)) + np.eye(12)[_community(np.arange(nodes), nodes)]
    node_columns = {"id": ids} | ({"features": list(values.astype(np.float32))} if features else {})
    pq.write_table(pa.table(node_columns), folder / "nodes.parquet")


def _write_job(folder, task, edge_keys, sections):
    job = {
        "name": "tiny",
        "task": task,
        "data": {"edges": {"path": "edges.parquet", **edge_keys}, "nodes": {"path": "nodes.parquet"}},
        "model": {"hidden": 8},
        "train": {"epochs": 10, "batch_size": 128},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(merged(job, sections)))
    return folder / "job.yaml"


def merged(tree, changes):
    nested = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(tree.get(key), dict)}
    return tree | {key: merged(tree[key], value) if key in nested else value for key, value in changes.items()}
