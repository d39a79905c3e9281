"""What is stored of the nodes: each type's ids, moments and features, and the columns that span all types."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from halograph.storage.graph import NODES_FILE, TEST, TRAIN, write_columns
from halograph.storage.pairs import DESTINATION, LINKS, NODES, SOURCE
from halograph.storage.schema import NODE_ROWS_FILE, Moments, NodeType, node_type_folder
from halograph.storage.settings.graph_types import naming
from halograph.tasks.ingest.embedding import embedded_column
from halograph.tasks.ingest.features import FeatureOwners, StoredFeatures, store_features
from halograph.tasks.ingest.ids import in_user_type
from halograph.tasks.ingest.nodes import Nodes
from halograph.tasks.ingest.pairs.examples import PairExamples
from halograph.tasks.ingest.typed.edges import TypeEdges
from halograph.tasks.ingest.typed.nodes import Numbering, TypeNodes
from halograph.tasks.ingest.typed.splits import Splits
from halograph.tasks.ingest.typed.tables import Request
from halograph.tasks.ingest.whole_columns import date_columns
from halograph.tasks.ingest.work import release_memory


def splits_in_time(moments: Moments, last_training: float) -> Splits:
    """TRAIN for the rows that some training example may see."""
    return np.where(moments < last_training, np.int8(TRAIN), np.int8(TEST))


@dataclass(frozen=True)
class NodeWriter:
    request: Request
    numbering: Numbering
    moments: dict[str, Moments]  # of the types that have times
    examples: Nodes | PairExamples  # those are the target type's nodes
    learned: TypeEdges | None  # in a pair task
    last_training: float | None  # the moment of the last training example, where examples have times

    def write(self) -> list[tuple[NodeType, StoredFeatures | None]]:
        splits = self._feature_splits()
        columns: dict[str, Any] = {"key": self.numbering.keys, "split": splits}
        if isinstance(self.examples, Nodes):
            span, rows = self.numbering.types[self.request.learned].span, np.full(len(splits), -1)
            rows[span] = np.arange(span.stop - span.start)
            columns |= {"label": self.examples.labels.at(rows).as_column(), "split": splits * (rows >= 0)}
        elif self.learned and self.request.unit == LINKS and self.learned.src is not self.learned.dst:
            columns["side"] = np.zeros(len(splits), np.int8)
            columns["side"][self.learned.src.span], columns["side"][self.learned.dst.span] = SOURCE, DESTINATION
        write_columns(self.request.folder / NODES_FILE, columns)
        return [self._write_type(each, splits[each.span]) for each in self.numbering.types.values()]

    def _feature_splits(self) -> Splits:
        """Transforms are fitted on the rows in TRAIN."""
        types, examples = self.numbering.types, self.examples
        splits = np.full(len(self.numbering), TRAIN, np.int8)
        if isinstance(examples, Nodes):
            splits[types[self.request.learned].span] = examples.splits
        elif self.last_training is not None:
            for name, moments in self.moments.items():
                splits[types[name].span] = splits_in_time(moments, self.last_training)
            if self.request.unit == NODES:
                splits[examples.pairs.src[examples.splits == TRAIN]] = TRAIN
        elif self.learned:
            by_examples = examples.node_splits(len(splits), self.request.unit)
            for end in (self.learned.src, self.learned.dst):
                splits[end.span] = by_examples[end.span]
        return splits

    def _write_type(self, nodes: TypeNodes, splits: Splits) -> tuple[NodeType, StoredFeatures | None]:
        folder = node_type_folder(self.request.folder, self.numbering.place(nodes.name))
        folder.mkdir(parents=True)
        ids, moments = in_user_type(nodes.nodes.ids, nodes.nodes.id_types), self.moments.get(nodes.name)
        columns = {"id": ids, "key": self.numbering.keys[nodes.span], "split": splits}
        write_columns(folder / NODE_ROWS_FILE, columns | ({} if moments is None else {"moment": moments}))
        with naming(nodes.key):
            features = self._store_features(nodes)
        release_memory()
        described = (features.columns, tuple(features.pieces)) if features else ([], ())
        span = nodes.span
        return NodeType(nodes.name, folder, span.start, span.stop, moments is not None, nodes.key, *described), features

    def _store_features(self, nodes: TypeNodes) -> StoredFeatures | None:
        if nodes.source is None or not nodes.source.roles.features:
            return None
        request, roles, chunks, order = self.request, nodes.source.roles, nodes.chunks, nodes.order
        whole = date_columns(nodes.source.table, roles.dates, chunks, order, nodes.scratch)
        if model := request.types.nodes[nodes.name].text_model:
            whole += [embedded_column(x, model, chunks, order, request.store, request.pool) for x in roles.embedded]
        labelled = self.examples if isinstance(self.examples, Nodes) and nodes.name == request.learned else nodes.nodes
        folder, owners = node_type_folder(request.folder, self.numbering.place(nodes.name)), FeatureOwners.of(labelled)
        return store_features(roles.spilled, chunks, whole, order, owners, nodes.scratch, folder, request.pool)
