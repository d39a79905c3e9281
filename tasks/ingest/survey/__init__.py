"""A first look at someone's files: the settings that they seem to need, each guess with its reason."""

import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from halograph.storage import pairs
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.secrets import without_secrets
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest, names
from halograph.tasks.ingest.ids import join_ids
from halograph.tasks.ingest.readers.tables import EDGES, NODES, TARGET
from halograph.tasks.ingest.survey.edge_settings import propose_edges
from halograph.tasks.ingest.survey.giveaways import edge_giveaways
from halograph.tasks.ingest.survey.links import Link, best_id, find_link, id_candidates, mismatch
from halograph.tasks.ingest.survey.node_settings import may_have_gaps, propose_features, propose_label
from halograph.tasks.ingest.survey.pair_roles import assign_pair_roles
from halograph.tasks.ingest.survey.pair_settings import propose_pairs
from halograph.tasks.ingest.survey.proposal import GUESS, Choices, NeedsSetting, Proposal
from halograph.tasks.ingest.survey.related import propose_related
from halograph.tasks.ingest.survey.roles import Opener, assign_roles, holds_only_labels, tables_in
from halograph.tasks.ingest.survey.samples import Sample, found_in, share
from halograph.trainer.objectives import example_unit

_TRIAL_BYTES = 500_000_000  # decoded; ingesting this much on one thread takes seconds
_FOR_EDGES = "To predict a column of the edges, give --task edge_classification or --task edge_regression."


def survey(paths: Sequence[str], choices: Choices) -> Proposal:
    """Small inputs are ingested on trial, and large ones judged by samples."""
    proposal = Proposal()
    if choices.task is not None:
        proposal.set("task", choices.task)
    unit = example_unit(proposal.task)  # refuses an unknown one
    with tempfile.TemporaryDirectory() as scratch, StageStore(Path(scratch)) as store, ThreadPoolExecutor(1) as pool:
        opener = Opener(choices, store, Path(scratch), pool)
        if propose_related(proposal, paths, opener):
            return proposal
        try:
            if unit == pairs.NODES:
                paths = tables_in(paths[0], opener) if len(paths) == 1 else paths
                samples = list(_propose(proposal, assign_roles(paths, opener), opener).values())
            else:
                samples = propose_pairs(proposal, assign_pair_roles(paths, opener, unit), choices, unit)
            with_features = [NODES, EDGES] if proposal.values.get(f"{EDGES}.features") else [NODES]
            if sum(part.size for sample in samples for part in sample.table.parts) <= _TRIAL_BYTES:
                _try(proposal, store, pool)
            elif any(may_have_gaps(sample) for sample in samples if sample.table.key in with_features):
                proposal.set("data.fill", "mean", "for any missing feature values")
        except InputError as error:
            message = without_secrets(str(error))
            if not re.search(r"[Ss]et (data|target)\.", message):
                raise InputError(message) from None
            if not proposal.section(EDGES):
                for key, path in zip((EDGES, NODES, TARGET), paths, strict=False):
                    proposal.set(f"{key}.path", path)
            raise NeedsSetting(message, proposal) from None
    return proposal


def _propose(proposal: Proposal, samples: dict[str, Sample], opener: Opener) -> dict[str, Sample]:
    choices, edges, nodes = opener.choices, samples[EDGES], samples.get(NODES)
    if nodes is None and (choices.id or choices.label):
        advice = f" {_FOR_EDGES}" if choices.label else ""
        raise InputError(
            f"--id and --label name columns of a node table, and {edges.table.name} holds only edges.{advice}"
        )
    with_label = [key for key, x in samples.items() if choices.label and names.matches(x.table.columns, choices.label)]
    if with_label == [EDGES]:
        raise InputError(f"--label names {choices.label!r}, a column of the edges in {edges.table.name}. {_FOR_EDGES}")
    link = find_link(edges, nodes, choices.id)
    if nodes and link.checked and link.kept < 1 and _labels_some_nodes(samples, link, choices):
        samples = {EDGES: edges, TARGET: opener.open(nodes.path, TARGET)[TARGET]}
        nodes, link = None, find_link(edges, None, None)
    if nodes and link.checked and link.kept < 0.5:
        raise mismatch(edges, nodes, link)

    for key, sample in samples.items():
        proposal.set_table(key, sample)
    propose_edges(proposal, edges, link)
    if nodes and link.id:
        remark = "the edges' ends are in this column" if link.checked else GUESS
        proposal.set(f"{NODES}.id", nodes.reference(link.id), None if names.plain(link.id) in names.IDS else remark)
        label = None if TARGET in samples else propose_label(proposal, nodes, link.id, choices)
        propose_features(proposal, nodes, link.id, label)
        if link.kept < 1 and link.checked:
            proposal.set("data.dangling", "drop", f"about {1 - link.kept:.1%} of edges name an unknown node, or none")
    if target := samples.get(TARGET):
        target_id = _target_id(target, *_node_ids(edges, nodes, link), choices)
        proposal.remarks[f"{TARGET}.path"] = "the predictions have a row for each row of this table"
        proposal.set(f"{TARGET}.id", target.reference(target_id))
        propose_label(proposal, target, target_id, choices)
    return samples


def _labels_some_nodes(samples: dict[str, Sample], link: Link, choices: Choices) -> bool:
    """Whether the second table is one of labels. As a node table, it would drop the edges of all other nodes."""
    edges, nodes = samples[EDGES], samples[NODES]
    if TARGET in samples or nodes.path == edges.path or not holds_only_labels(nodes):
        return False
    try:
        label = propose_label(Proposal(), nodes, str(link.id), choices)
    except InputError:
        return False
    return label is not None


def _node_ids(edges: Sample, nodes: Sample | None, link: Link) -> tuple[pa.Array, bool]:
    if nodes and link.id:
        return nodes.all_ids(link.id)
    (src, checked), (dst, _) = edges.all_ids(link.src), edges.all_ids(link.dst)
    return join_ids([src, dst]), checked


def _target_id(target: Sample, node_ids: pa.Array, checked: bool, choices: Choices) -> str:
    has_chosen = choices.id is not None and names.matches(target.table.columns, choices.id)
    candidates = id_candidates(target, choices.id if has_chosen else None)
    values = [target.ids(name) for name in candidates]
    shares = [0.0 if ids is None else share(found_in(ids, node_ids)) for ids in values]
    best = best_id(list(zip(candidates, shares, strict=True)))
    if checked and shares[best] < 0.5:
        raise InputError(
            f"{1 - shares[best]:.0%} of the rows of {target.table.name} name no node of the graph, so no job was "
            f"written. The best match is {candidates[best]!r}, with "
            f"{names.listing(target.values[candidates[best]][:3].to_pylist())}, and the nodes have ids such as "
            f"{names.listing(node_ids[:3].to_pylist())}. Export the tables with the same ids."
        )
    return candidates[best]


def _try(proposal: Proposal, store: StageStore, pool: Executor) -> None:
    data = proposal.data
    nodes = data.nodes and replace(data.nodes, text=())  # slow to read, and never at fault
    stage = ingest(replace(data, nodes=nodes, dangling="drop"), store, pool, proposal.task, proposal.target)
    graph = StoredGraph.open(stage.folder)
    edges, target = graph.report["edges"], graph.report["labels"].get("own_table")
    losses = []
    if lost := edges["dangling"] + edges["without_id"]:
        losses.append(f"{lost:,} of {edges['rows']:,} edges name an unknown node, or none")
        if lost > edges["rows"] / 2:
            examples = f", such as {names.listing(edges['dangling_examples'])}" if edges["dangling"] else ""
            raise InputError(f"{losses[0]}{examples}, so no job was written. Check that both exports are whole.")
    if target and target["dangling"]:
        losses.append(f"{target['dangling']:,} of {target['rows']:,} labels name an unknown node")
    for key, noun in (("asked", "pairs to score"), ("negatives", "negatives")):
        if (table := graph.report.get("pairs", {}).get(key)) and (lost := table["dangling"] + table["without_id"]):
            losses.append(f"{lost:,} of {table['rows']:,} {noun} name an unknown node, or none")
    if losses:
        proposal.set("data.dangling", "drop", "; ".join(losses))
    edge_table = graph.edge_table()
    tables = [*graph.node_tables, *filter(None, [edge_table])]
    if gaps := sum(column["gaps"] for table in tables for column in table.columns):
        proposal.set("data.fill", "mean", f"missing feature values: {gaps:,}")
    if graph.unit != pairs.NODES:
        _remark_on_pairs(proposal, graph)
    elif edges["symmetric"] and not edges["reverses_added"] and GUESS in proposal.remarks[f"{EDGES}.undirected"]:
        proposal.set(f"{EDGES}.undirected", False, "every edge has its reverse already")
    if more := edges.get("more_ids_in"):
        proposal.remarks[f"{EDGES}.dst"] = (
            f"{more!r} holds ids too: if a row lists several edges, export one edge a row"
        )
    if copies := graph.report["features"]["equal_to_label"]:
        proposal.remarks[f"{NODES}.features"] = f"remove {names.listing(copies)}, which gives the label away"


def _remark_on_pairs(proposal: Proposal, graph: StoredGraph) -> None:
    labels = graph.report["labels"]
    if labels["split_by"] == "column" and not labels["split_sizes"]["val"]:
        proposal.remarks[f"{TARGET if labels.get('own_table') else EDGES}.split"] = (
            "no row is `val`, so the last epoch is kept and `tune` cannot run; null makes a split that has some"
        )
    if leaks := edge_giveaways(graph):  # that the sample did not show
        proposal.remarks[f"{EDGES}.features"] = f"remove {names.listing(leaks)}, which gives the label away"
