"""What Halograph's ranks do in the benchmark: the trainer's own epochs, with validation only where it is asked for."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.clusters.orders import obey
from benchmarks.clusters.ranks import probes
from benchmarks.sampled.readings import reading
from halograph.storage.assignment import Assignment
from halograph.storage.graph import TEST, VAL
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.evaluation import evaluate
from halograph.trainer.loop import train_epoch
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare


class Rank:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def start(self, assignment: dict[str, Any], depth: int) -> None:
        given = Assignment.from_json(assignment)
        assert given.train is not None
        self._part = Part(given, self._transport)
        self._model, self._mode = prepare(given, given.train, self._part, depth)
        self._optimiser, self._done = Optimiser(self._model, self._part, given.train), count()

    def epochs(self, number: int, scored: bool = False) -> dict[str, Any]:
        self._transport.barrier()
        readings, records = [reading()], []
        for _ in range(number):
            records.append(train_epoch(self._part, self._mode, self._optimiser, next(self._done)))
            readings.append(reading())
            records[-1] |= self._scores() if scored else {}
        return {"readings": readings, "records": records}

    def finish(self) -> None:
        self._mode.finish()

    def _scores(self) -> dict[str, Any]:
        val, test = self._part.owned_in(VAL), self._part.owned_in(TEST)
        embeddings = torch.cat(list(self._mode.embed(np.concatenate([val, test]))))
        outputs = self._model.outputs(embeddings).split([len(val), len(test)])
        splits = zip(("val", "test"), (VAL, TEST), outputs, strict=True)
        return {name: evaluate(self._model.labelled, self._part, split, [rows]) for name, split, rows in splits}


def serve(request: dict[str, Any], transport: Transport) -> dict[str, Any]:
    rank = Rank(transport)
    actions = {"start": rank.start, "epochs": rank.epochs, "finish": rank.finish, **probes(transport)}
    obey(Path(request["orders"]), transport.rank, actions, transport.events.advance)
    return {}
