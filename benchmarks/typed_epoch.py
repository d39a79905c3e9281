"""A full-graph epoch of per-relation GraphSAGE on hgb-acm, against PyG's `to_hetero`, with equal threads.

python -m benchmarks.typed_epoch [--threads 1 2] [--dropout 0 0.5] [--epochs 15]

hgb-acm is read from $HALOGRAPH_DATA. It exits 1 if the two compute different things, or Halograph is not twice as fast.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import yaml

from benchmarks import typed_epoch_pyg as pyg
from benchmarks.machine import summary
from halograph.flows.config.job_file import load_job
from halograph.storage.assignment import Assignment
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from halograph.tasks.train.model_card import draft_card
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.loop import train_epoch
from halograph.trainer.model.typed_inputs import TYPE_ENCODERS
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare

HIDDEN, LAYERS, LR, WEIGHT_DECAY = 64, 2, 0.001, 5e-4
LEAD, TOLERANCE = 2.0, 1e-4
TRIAL_EPOCHS = 2  # of each of PyG's forms, after one to warm up


def write_job(tables: Path, folder: Path) -> Path:
    nodes = {name: {"path": str(tables / f"{name}.parquet"), "features": ["features"]} for name in pyg.NODE_TYPES}
    nodes["term"]["features"] = []
    edges = {
        name: {"path": str(tables / f"{name}.parquet"), "src_type": pyg.TARGET, "dst_type": other}
        for name, other in pyg.EDGE_TYPES.items()
    }
    job = {
        "name": "typed-epoch",
        "data": {"node_types": nodes, "edge_types": edges, "normalize": "none"},
        "target": {"type": pyg.TARGET},
        "model": {"type": "sage", "hidden": HIDDEN, "layers": LAYERS},
        "train": {"mode": "full", "lr": LR, "weight_decay": WEIGHT_DECAY},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def assign(job_file: Path) -> Assignment:
    """The stages before training, for one worker."""
    job, folder = load_job(job_file), job_file.parent
    with StageStore(folder / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        draft_card(job, graph, pool).save(folder / "model")
        mapping = map_nodes(graph, {"worker": 1.0}, "equal", store, pool)
        parts = partition(graph, mapping, reorder(graph, ["none"], store, pool), "none", store, pool)
    return Assignment(
        graph=graph.folder, partition=parts.folder, model=folder / "model", scores=folder, train=job.train
    )


class Rank:
    """The trainer's one rank, in this process."""

    def __init__(self, assignment: Assignment, dropout: float):
        card = assignment.card()
        replace(card, settings=replace(card.settings, dropout=dropout)).save(assignment.model)
        self.part = Part(assignment, Transport(torch.device("cpu"), Events()))
        self.model, self.mode = prepare(assignment, assignment.train, self.part)
        self._optimiser, self._epochs = Optimiser(self.model, self.part, assignment.train), itertools.count()
        self._schema = self.part.stored.schema

    def epoch(self):
        return train_epoch(self.part, self.mode, self._optimiser, next(self._epochs))["loss"]

    def _positions(self, node_type):
        (table,) = (each for each in self._schema.nodes if each.name == node_type)
        return self.part.positions[table.start : table.stop]

    @torch.no_grad()
    def take_weights(self, peer: pyg.HeteroSage):
        """PyG has own-row weights and a bias for each relation. Their sums are those of the node type."""
        schema, numbers = self._schema, {name: number for number, name in enumerate(pyg.NODE_TYPES)}
        for name, linear in peer.maps.items():
            self.model.module.get_submodule(TYPE_ENCODERS).features[str(numbers[name])].load_state_dict(
                linear.state_dict()
            )
        vectors, keys = self.model.vectors, self.part.keys[self._positions("term")]
        vectors.values[np.argsort(vectors.keys)] = peer.vectors["term"][np.argsort(keys)]
        vectors.learned[:] = True
        for index, layer in enumerate(self.model.layers):
            conv, theirs = (
                getattr(layer, "conv", layer),
                dict(peer.sage.convs.get_submodule(str(index)).named_children()),
            )
            conv.own_weight.zero_()
            conv.terms.bias.zero_()
            for number, message in enumerate(schema.messages):
                relation = pyg.relation(schema.edges[message.edge_type].name, message.is_reverse)
                if (other := theirs.get("__".join(relation))) is not None:
                    conv.weight[number] = other.lin_l.weight
                    conv.own_weight[numbers[relation[2]]] += other.lin_r.weight
                    conv.terms.bias[numbers[relation[2]]] += other.lin_l.bias

    def logits(self):
        return torch.cat(list(self.mode.embed(self._positions(pyg.TARGET))))


def difference(rank: Rank, peer: pyg.HeteroSage, data: pyg.Acm) -> float:
    """The largest between the papers' logits, as a share of the largest logit, over all of PyG's forms."""
    rank.take_weights(peer)
    ours = rank.logits()
    with torch.no_grad():
        theirs = torch.stack([peer.eval()(data.features, data.adjacency(form)) for form in pyg.FORMS])
    return float((theirs - ours).abs().max() / ours.abs().max())


def seconds(epoch) -> float:
    began = time.perf_counter()
    epoch()
    return time.perf_counter() - began


def race(rank: Rank, peer: pyg.HeteroSage, data: pyg.Acm, epochs: int) -> tuple[float, float, str]:
    """Our median seconds, PyG's, and its fastest form. The two take turns, so that both meet the same machine."""
    forms = {form: pyg.trainer(data, peer, form, LR, WEIGHT_DECAY) for form in pyg.FORMS}
    trials = {form: min(seconds(epoch) for _ in range(1 + TRIAL_EPOCHS)) for form, epoch in forms.items()}
    print("  PyG's forms:", ", ".join(f"{form} {1e3 * x:.0f} ms" for form, x in trials.items()), file=sys.stderr)
    best = min(trials, key=trials.get)
    rank.epoch()
    ours, theirs = zip(*[(seconds(rank.epoch), seconds(forms[best])) for _ in range(epochs)], strict=True)
    return statistics.median(ours), statistics.median(theirs), best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--dropout", type=float, nargs="+", default=[0.0, 0.5])
    parser.add_argument("--epochs", type=int, default=15, help="timed, of each")
    options = parser.parse_args()
    if not os.environ.get("HALOGRAPH_DATA"):
        parser.error("Set HALOGRAPH_DATA to the folder of real graphs.")
    if min(options.epochs, *options.threads) < 1:
        parser.error("--epochs and --threads must be at least 1")
    tables = Path(os.environ["HALOGRAPH_DATA"]).resolve() / "tables" / "hgb-acm"
    print(summary("halograph", "torch", "torch-geometric"), end="\n\n")
    print("| threads | dropout | Halograph (ms) | PyG (ms) | PyG's fastest form | times as fast |\n" + "|---" * 6 + "|")
    data, leads = pyg.Acm(tables), []
    with tempfile.TemporaryDirectory() as folder:
        assignment = assign(write_job(tables, Path(folder)))
        for threads, dropout in itertools.product(options.threads, options.dropout):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            rank, peer = Rank(assignment, dropout), pyg.HeteroSage(data, HIDDEN, LAYERS, dropout)
            if not (apart := difference(rank, peer, data)) <= TOLERANCE:
                sys.exit(f"With the same weights, the logits differ by {apart:.1e} of the largest.")
            ours, theirs, form = race(rank, peer, data, options.epochs)
            leads.append(theirs / ours)
            print(
                f"| {threads} | {dropout} | {1e3 * ours:.0f} | {1e3 * theirs:.0f} | {form} | {leads[-1]:.2f} |",
                flush=True,
            )
    sys.exit(0 if min(leads) >= LEAD else 1)


if __name__ == "__main__":
    main()
