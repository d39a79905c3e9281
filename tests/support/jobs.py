"""Small jobs on disk, and their stages without Prefect, Dask or MLflow."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml

from halograph.flows.config.job_file import load_job
from halograph.storage.assignment import Assignment
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.cache import Room, plan_cache
from halograph.tasks.ingest import ingest_job
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from halograph.tasks.train.model_card import draft_card
from halograph.tasks.workload import workload_of
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.model.label_inputs import store_known_labels
from halograph.trainer.work import carry_out
from support.clusters import declared
from support.ranks import on_ranks

CLASSES = ("ant", "bee", "cat")
# What `model.type: auto` puts around the layers.
AS_AUTO = dict.fromkeys(("projection", "residual", "layer_norm", "head", "label_inputs"), True) | {"input_dropout": 0.2}


def write_job(
    folder, *, nodes=240, classes=3, seed=0, weighted=False, clustered_seeds=False, labels="class", **sections
):
    """A directed graph with communities, a hub, self loops, repeated edges, isolated and unlabelled nodes.

    Node i is called `n{i}`. With `clustered_seeds`, all training nodes lie in the first community. `labels`
    is `class`, `list` for several classes a node, or `number`, which makes the task regression.
    """
    random = np.random.default_rng(seed)
    community = np.arange(nodes) * 3 // nodes
    label = np.where(random.random(nodes) < 0.8, community, random.integers(3, size=nodes)) % classes
    src = random.integers(nodes - 5, size=nodes * 6)
    near = community[src] * (nodes // 3) + random.integers(nodes // 3 - 5, size=len(src))
    dst = np.where(random.random(len(src)) < 0.9, near, random.integers(nodes - 5, size=len(src)))
    dst[:60] = 3
    split = random.choice(["train", "val", "test"], nodes, p=[0.5, 0.25, 0.25])
    if clustered_seeds:
        split[(split == "train") & (community > 0)] = "test"
    features = (random.normal(size=(nodes, 12)) + np.eye(12)[label]).astype(np.float32)

    folder.mkdir(parents=True, exist_ok=True)
    ids = pa.array([f"n{number}" for number in range(nodes)])
    edges = {"src": ids.take(src), "dst": ids.take(dst), "w": random.uniform(0.5, 2, len(src))}
    values = {
        "class": [CLASSES[index] for index in label],
        "list": [[CLASSES[index], *["dog"] * int(row[5] > 0)] for index, row in zip(label, features, strict=True)],
        "number": 1e6 + 500 * community + 100 * features[:, 5].astype(np.float64),
    }
    column = pa.array(values[labels], mask=np.arange(nodes) % 17 == 0)
    pq.write_table(pa.table(edges), folder / "edges.parquet")
    pq.write_table(
        pa.table({"id": ids, "features": list(features), "label": column, "split": split}), folder / "nodes.parquet"
    )
    job = {
        "name": "tiny",
        "data": {
            "edges": {"path": "edges.parquet", "weight": "w" if weighted else None},
            "nodes": {"path": "nodes.parquet"},
        },
        "model": {"hidden": 8, **sections.pop("model", {})},
        "train": {"epochs": 10, "batch_size": 32, **sections.pop("train", {})},
        **({"task": "node_regression"} if labels == "number" else {}),
        **sections,
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def change_nodes(job_file, **columns):
    """Replace or add columns of the node table that `write_job` wrote."""
    path = job_file.with_name("nodes.parquet")
    table = pq.read_table(path)
    pq.write_table(pa.table({name: table[name] for name in table.column_names} | columns), path)


def assign(
    job_file, workers, overrides=None, workspace=None, cluster=None, room=None, warm=None, mapping=None, **changes
):
    """Go through the stages before training, for `workers` equal workers.

    `warm` is the card of a model to start from, and `mapping(graph, store)` makes the map stage in METIS's place.
    """
    job = load_job(job_file, overrides)
    workspace = workspace or job_file.parent / "workspace"
    names = [f"w{rank}" for rank in range(workers)]
    ordering = job.reorder.replace("auto", "none")
    with StageStore(workspace) as store, ThreadPoolExecutor(2) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        card = draft_card(job, graph, pool, warm)
        strategy = job.mapping.strategy.replace("auto", "equal")
        shares = dict.fromkeys(names, 1.0)
        mapped = mapping(graph, store) if mapping else map_nodes(graph, shares, strategy, store, pool)
        parts = partition(graph, mapped, reorder(graph, [ordering], store, pool), ordering, store, pool)
        cluster, rooms = cluster or declared({"w": {"count": workers}}), [room or Room(8 << 30)] * workers
        workload = workload_of(job, card, graph)
        cache = plan_cache(job, graph, workload, parts, cluster, rooms, store, pool, changes.get("routes"))
    out = workspace / "out" / uuid.uuid4().hex
    card.save(out / "model")
    store_known_labels(out / "model", graph)
    assignment = Assignment(
        graph=graph.folder,
        partition=parts.folder,
        model=out / "model",
        scores=out / "scores",
        backend=job.train.backend,
        embeddings=job.predict.embeddings,
        top_k=job.predict.top_k,
        search=job.predict.search,
        train=job.train,
        cache=cache.folder,
    )
    return replace(assignment, **changes)


def account_of(assignment, workers):
    """Rank 0's account of an assignment."""
    return on_ranks(workers, _carry_out, assignment)[0]


def account_here(assignment, **changes):
    """The account of one rank in this process, which is quicker to start."""
    return carry_out(replace(assignment, **changes), Transport(torch.device("cpu"), Events()))


def losses(account):
    return [record["loss"] for record in account.history]


def _carry_out(transport, assignment):
    return carry_out(assignment, transport)
