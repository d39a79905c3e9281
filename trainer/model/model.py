"""Runs a model's layers, adding what lies around them: dropout, precision, the projection and the head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self, cast

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from halograph.kernels import Graph
from halograph.kernels.nn.arguments import block_rows
from halograph.kernels.noise import dropout
from halograph.storage.graph import StoredGraph
from halograph.storage.model import WEIGHTS, ModelCard
from halograph.storage.settings.job import MODEL_TYPES
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import HOST, upload
from halograph.trainer.distributed.features import Features, RowsByType
from halograph.trainer.distributed.part import Part
from halograph.trainer.features.formats import InputRows
from halograph.trainer.model.encoders import FIRST_ROWS, OUTPUT_NETWORK, PROJECTION, build_encoder
from halograph.trainer.model.label_inputs import KnownLabels, label_inputs
from halograph.trainer.model.narrow_inputs import narrow_inputs
from halograph.trainer.model.typed_inputs import TYPE_ENCODERS, TypeEncoders
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import LabelObjective, with_labels
from halograph.trainer.streams import Purpose, stream
from halograph.trainer.vectors.table import Fallback, NodeVectors

# Among the encoder's modules, under names that a user's class is unlikely to have.
HEAD, FALLBACK = "objective_head", "new_nodes"


@dataclass(frozen=True)
class HeadRows:
    """What the head needs of some nodes beside their embeddings."""

    keys: Tensor
    labels: Tensor | None  # their label inputs

    def take(self, places: NDArray[np.integer], device: torch.device) -> "HeadRows":
        index = torch.from_numpy(places.astype(np.int64))
        labels = None if self.labels is None else upload(self.labels.index_select(0, index), device)
        return HeadRows(upload(self.keys.index_select(0, index), device), labels)

    def __getitem__(self, rows: slice) -> "HeadRows":
        return HeadRows(self.keys[rows], None if self.labels is None else self.labels[rows])


class Model:
    """An encoder, which gives embeddings, and its objective's head."""

    def __init__(self, card: ModelCard, device: torch.device, seed: int = 0) -> None:
        self.card = card
        self.objective = objective_of(card.target)
        self.settings = settings = self.objective.encoder(card.settings)
        features, width = card.transform.width, self.objective.embedding_width
        self.workload = Workload(settings, features, width, card.precision, "native", card.inputs)
        self.dtype: torch.dtype = getattr(torch, card.precision)  # of features and activations
        self.exact_dtype = torch.promote_types(self.dtype, torch.float32)  # of weights, embeddings and the loss
        module = build_encoder(features, width, settings, seed, card.inputs, card.type_names)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(stream(seed, "head", 0))
            self.head = self.task_head = self.objective.head()
            if card.inputs.vector_width:
                module.add_module(FALLBACK, Fallback(card.inputs.vector_width, len(card.inputs.type_widths) or 2))
            self._type_encoders = TypeEncoders(card.inputs, settings.width) if card.types else None
        if self._type_encoders:
            module.add_module(TYPE_ENCODERS, self._type_encoders)
        module.add_module(HEAD, self.head)
        if settings.head:
            self.head = nn.Sequential(module.get_submodule(OUTPUT_NETWORK), self.head)
        self.module = module.to(device, self.exact_dtype)
        self.layers: list[nn.Module] = list(cast(nn.ModuleList, self.module.layers))
        for layer in self.layers:
            layer.train()  # `apply` takes a layer's mode for that of all its modules, whatever a user's class has set
        self._device = device
        self._seed = seed
        spares = settings.input_dropout is not None and card.inputs.features
        narrow = [narrow_inputs(transform) if spares else [] for transform in card.node_transforms]
        # For each table of nodes, the inputs that `model.input_dropout` spares.
        self._spared = [torch.tensor(places, device=HOST).to(device) if places else None for places in narrow]
        self._folder: Path | None = None  # of a model that has been trained
        self._stored_vectors: Path | None = None  # the model whose vectors this one starts with
        self.vectors: NodeVectors | None = None  # this rank's, once the model has been placed
        self._is_light = settings.type == "lightgcn" and settings.layers > 0

    @property
    def labelled(self) -> LabelObjective:
        return with_labels(self.objective)

    @cached_property
    def criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        return self.labelled.criterion(self._device, self.exact_dtype)

    @property
    def folder(self) -> Path | None:
        """Where a trained model was loaded from."""
        return self._folder

    @property
    def fallback(self) -> Fallback:
        return cast(Fallback, self.module.get_submodule(FALLBACK))

    def place(self, part: Part) -> None:
        """Take the vectors of this rank's nodes, if the model has any. Its other weights must be loaded by now."""
        if self.card.inputs.vector_width:
            self.vectors = NodeVectors(part, self.fallback, self._seed, self._stored_vectors)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        model = cls(ModelCard.open(folder), device)
        model.load_weights(folder)
        return model

    def load_weights(self, folder: Path) -> None:
        self.module.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        self._folder = self._stored_vectors = folder

    def start_from(self, folder: Path) -> None:
        """Take an earlier model's weights. Inputs that it lacked get weights of zero, so the outputs begin as its own.

        A tensor that follows the input's width in some other way, as one of a user's class may, keeps its first draw.
        """
        earlier, self._stored_vectors = ModelCard.open(folder), folder
        stored, weights = safetensors.torch.load_file(folder / WEIGHTS), self.weights()
        for name in stored.keys() & weights.keys():
            old, new = stored[name].to(weights[name].dtype), weights[name]
            changed = [(axis, *sizes) for axis, sizes in enumerate(zip(old.shape, new.shape, strict=False))]
            changed = [(axis, before, now) for axis, before, now in changed if before != now]
            if old.shape == new.shape:
                weights[name] = old
            elif name.startswith(HEAD) and [axis for axis, _, _ in changed] == [0]:  # new relations follow the old
                new[: len(old)] = old
            elif len(changed) == 1:
                places, width = self._earlier_inputs(earlier, name)
                if changed[0][1:] == (len(places), width):
                    # A vector, such as a normalisation's gain, stays as drawn: at zero it would shut new inputs out.
                    (new.zero_() if new.ndim > 1 else new).index_copy_(changed[0][0], torch.from_numpy(places), old)
        self.module.load_state_dict(weights)

    def _earlier_inputs(self, earlier: ModelCard, weight: str) -> tuple[NDArray[np.int64], int]:
        """Where an earlier model's inputs stand among those that the weight of this name may take, and their number."""
        table = TypeEncoders.type_of(weight) or 0
        now, then = self.card.node_transforms[table], earlier.node_transforms[table]
        vectors = 0 if self.card.types else self.card.inputs.vector_width
        places = now.places_of(then) if then.columns else np.empty(0, np.int64)
        return np.concatenate([places, now.width + np.arange(vectors)]), now.width + vectors

    def weights(self, device: torch.device = HOST) -> dict[str, Tensor]:
        """A copy of the model's state."""
        return {name: value.to(device, copy=True).contiguous() for name, value in self.module.state_dict().items()}

    @property
    def joins_inputs(self) -> bool:
        """Whether `first_rows` are other than the features."""
        return self._is_light or self.card.inputs.vector_width > 0 or self.card.types is not None

    def first_rows(
        self, features: Features, vectors: Tensor | None, keys: Tensor, backend: str, step: int | None
    ) -> Tensor:
        """What the first layer takes of some nodes: their features followed by their vectors, or their type's code.

        Compact features pass through as they are, unless it `joins_inputs`. They stand in for a tensor in `layer`.
        """
        if isinstance(features, RowsByType):
            x = self._encoded(features, vectors, keys, backend, step)
        else:
            if self._is_light and self.card.inputs.features:
                features = self._dropped_features(features, keys, backend, step)
            parts = [cast(Tensor, features)] * self.card.inputs.features
            parts += [] if vectors is None else [vectors.to(self.dtype)]
            x = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if not self._is_light:
            return x
        with self._in_precision():
            return self.module.get_submodule(FIRST_ROWS)(x).to(self.dtype)

    def _encoded(
        self, features: RowsByType, vectors: Tensor | None, keys: Tensor, backend: str, step: int | None
    ) -> Tensor:
        def dropped(table: int, rows: InputRows) -> InputRows:
            return self._dropped_features(rows, keys.index_select(0, features.places[table]), backend, step, table)

        assert self._type_encoders is not None
        with self._in_precision():
            return self._type_encoders(features, vectors, dropped)

    def aged(self, first_rows: Tensor, log_ages: Tensor) -> Tensor:
        assert self._type_encoders is not None
        with self._in_precision():
            return self._type_encoders.aged(first_rows, log_ages)

    def with_first_rows(self, out: Tensor, first: Callable[[], Tensor]) -> Tensor:
        """What follows each layer. `first` gives `first_rows` that start with those of the nodes in `out`.

        LightGCN's embedding sums the inputs after 0, 1, 2, ... hops. By Horner's rule, that is adding them after each.
        """
        if not self._is_light:
            return out
        rows = first()
        return out + (rows if len(rows) == len(out) else rows[: len(out)])

    def layer(self, index: int, x: Tensor, graph: Graph, step: int | None = None) -> Tensor:
        """One layer on the sources' rows `x`: as in training step `step`, or without dropout if that is None."""
        x = self.layer_input(index, x, graph.keys, graph.backend, step)
        view = graph if step is None else graph.with_stream(stream(self._seed, "attention", step, index))
        # The built-in layers may then take both sides from `x` in one kernel. A user's class gets a plain pair.
        rows = block_rows(x, graph) if self.settings.type in MODEL_TYPES else (x, x[: graph.num_dst])
        out = self.apply(index, lambda layer: layer(rows, view), step)
        width = self.workload.layers[-1].outputs
        if index == len(self.layers) - 1 and out.shape != (graph.num_dst, width):
            raise ValueError(
                f"the last layer gave shape {tuple(out.shape)}, not one row for each of {graph.num_dst} "
                f"destinations and the {width} columns that its second argument asked for"
            )
        if not graph.num_dst and x.requires_grad:
            # A user's layer may answer an empty block without reading `x`. The backward pass must still reach the
            # exchanges that brought it, or the other ranks would wait in theirs.
            return out + x[:0].sum()
        return out

    def known_labels(self, graph: StoredGraph) -> KnownLabels:
        return KnownLabels.of(self.labelled, graph, self._folder)

    def head_rows(self, graph: StoredGraph, nodes: NDArray[np.integer]) -> HeadRows | None:
        """For these stored indices, in host memory. None without `model.head`."""
        if not self.settings.head:
            return None
        labels = None
        if self.settings.label_inputs:
            labels = torch.from_numpy(label_inputs(graph.topology(), self.known_labels(graph), nodes))
        return HeadRows(torch.from_numpy(graph.keys()[nodes]), labels)

    def embeddings(self, last: Tensor, rows: HeadRows | None, backend: str, step: int | None = None) -> Tensor:
        """What the head takes, from the last layer's outputs and the `head_rows` of the same nodes."""
        if rows is None:
            return last
        last = self._dropped(last, rows.keys, self.settings.dropout, backend, "embeddings", step)
        return last if rows.labels is None else torch.cat([last, rows.labels.to(last.dtype)], dim=1)

    @torch.no_grad()
    def outputs(self, embeddings: Tensor) -> Tensor:
        """What the head makes of `embeddings` outside training."""
        return self.head.eval()(embeddings)

    def layer_input(self, index: int, x: Tensor, keys: Tensor, backend: str, step: int | None) -> Tensor:
        """After dropout, and for the first layer after any projection of the features."""
        settings = self.settings
        if self._is_light:
            return x
        if index:
            return self._dropped(x, keys, settings.dropout, backend, "dropout", step, index)
        if self.card.types:  # each type's encoder has done the projection, but for its activation
            return self._dropped(
                x.relu() if settings.projection else x, keys, settings.dropout, backend, "projection", step
            )
        x = cast(Tensor, self._dropped_features(x, keys, backend, step))
        if not settings.projection:
            return x
        with self._in_precision():
            x = self.module.get_submodule(PROJECTION)(x)
        return self._dropped(x.to(self.dtype), keys, settings.dropout, backend, "projection", step)

    def apply(self, index: int, call: Callable[[nn.Module], Tensor], step: int | None) -> Tensor:
        """`call(layer)` in the model's precision."""
        if self.layers[index].training != (step is not None):  # setting it walks through all its modules
            self.layers[index].train(step is not None)
        with self._in_precision():
            out = call(self.layers[index])
        return out.to(self.dtype if index < len(self.layers) - 1 else self.exact_dtype)

    def _dropped_features(
        self, features: InputRows, keys: Tensor, backend: str, step: int | None, table: int = 0
    ) -> InputRows:
        rate, spared = self.settings.feature_dropout, self._spared[table]
        if step is None or rate == 0:
            return features
        if not isinstance(features, Tensor):
            return features.dropped(keys, rate, stream(self._seed, "dropout", step, 0), spared)
        x = self._dropped(features, keys, rate, backend, "dropout", step)
        return x if spared is None else x.index_copy_(1, spared, features.index_select(1, spared))

    def _in_precision(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.dtype, enabled=self.dtype != self.exact_dtype)

    def _dropped(
        self, x: Tensor, keys: Tensor, rate: float, backend: str, purpose: Purpose, step: int | None, index: int = 0
    ) -> Tensor:
        if step is None or rate == 0:
            return x
        return dropout(x, keys, rate, stream(self._seed, purpose, step, index), backend=backend)
