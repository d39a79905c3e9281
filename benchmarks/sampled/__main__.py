"""Trains the same sampled jobs with Halograph and with DistDGL on an emulated cluster.

    sudo .venv/bin/python -m benchmarks.sampled FOLDER...

Each folder holds edges.parquet and nodes.parquet. Results are kept in the workspace as they come, so a run that was
cut short goes on where it stopped.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.clusters.cases import CLUSTERS
from benchmarks.clusters.command import emulating, parse_options
from benchmarks.clusters.emulation import Emulation, Shape
from benchmarks.clusters.orders import Orders
from benchmarks.clusters.session import Session, open_session
from benchmarks.sampled.cases import (
    ALL,
    APPROXIMATE,
    DISTANT,
    MODELS,
    NETWORKS,
    ON_UNIFORM,
    SETTINGS,
    SHAPED,
    UNSHAPED,
    WITHOUT,
    Case,
    Variant,
)
from benchmarks.sampled.dense_graph import NAME as DENSE
from benchmarks.sampled.dense_graph import dense_graph
from benchmarks.sampled.peer import Peer
from benchmarks.sampled.report import report
from halograph.storage.files import read_json, write_json
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.job import CacheSettings
from halograph.storage.stages import StageStore
from halograph.tasks.profile import cluster_of, evened

STUDIES = ("halograph", "distdgl", "contributions", "uniform", "latency", "slowdown", "approximate")
SLOWED = {"two workers": (2, 3), "one worker": (3,)}  # those behind the link that slows down
EPOCHS_BEFORE, EPOCHS_AFTER = 3, 5
LEAST_SECONDS = 2.0  # of timed epochs, as predicted. DistDGL's fewest take longer than this on every graph


class Benchmark:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options, self._path = options, options.workspace / "results.json"
        self.results: dict[str, Any] = read_json(self._path) if self._path.exists() else {}
        # Stages last for one run, so that no time of planning is that of a reused stage.
        options.workspace.mkdir(parents=True, exist_ok=True)
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.workspace)))
        self._stack, self._pool = stack, stack.enter_context(ThreadPoolExecutor(2))
        self._case = cache(self._new_case)

    def run(self) -> None:
        options = self._options
        if set(options.studies) - {"distdgl"}:
            with open_session(options.workspace, "benchmarks.sampled.ranks:serve") as session:
                for folder, model in product(options.graphs, options.models):
                    self._ours(session, folder, model)
        for folder in options.graphs if "distdgl" in options.studies else ():
            self._theirs(folder)

    def _new_case(self, folder: Path, model: str) -> Case:
        store = self._stack.enter_context(StageStore(self._scratch / f"{folder.name}-{model}"))
        return Case(folder, model, store, self._pool)

    def _once(self, key: str, measure: Callable[[], Any]) -> Any:
        if key not in self.results:
            print(time.strftime("%X"), key, file=sys.stderr)
            self.results[key] = measure()
            self.results["machine"] = machine.summary("torch", "dgl")
            write_json(self._path, self.results)
        return self.results[key]

    def _ours(self, session: Session, folder: Path, model: str) -> None:
        case, name, studies = self._case(folder, model), f"{folder.name}/{model}", self._options.studies

        def profiled(shape: Shape) -> tuple[ClusterProfile, float]:
            links = self._once(f"links/{shape}", lambda: _timed(session, shape, lambda: session.order("network")))
            measure = partial(session.speeds, case.workload, on_blocks=True)
            speeds = self._once(f"speeds/{name}", lambda: _timed(session, shape, measure))
            measured = cluster_of(session.members, [{**speed, **links["found"][0]} for speed in speeds["found"]])
            return evened(measured, [None] * len(measured.workers)), links["seconds"] + speeds["seconds"]

        def timed(shape: Shape, variant: Variant) -> dict[str, Any]:
            cluster, profiling = profiled(shape)
            began = time.perf_counter()
            order, forecast = case.order(cluster, variant)
            planning = {"planning": case.ingest_seconds + time.perf_counter() - began, "profiling": profiling}
            planning |= {"predicted": forecast.epoch_seconds, "techniques": forecast.routes.techniques()}
            session.emulation.wire(shape)
            session.order("start", **order)
            with session.emulation.slowed(shape):
                epochs = max(case.timed_epochs, round(LEAST_SECONDS / forecast.epoch_seconds))
                answers = session.order("epochs", number=case.warm_epochs + epochs)
            session.order("finish")
            return _timing(answers, case) | planning | {"last": answers[0]["records"][-1]}

        def learned(variant: Variant, seed: int) -> list[dict[str, float]]:
            order, _ = case.order(profiled(NETWORKS[SHAPED])[0], variant, seed)
            session.emulation.wire(NETWORKS[UNSHAPED])  # the result does not depend on it
            session.order("start", **order)
            records = session.order("epochs", number=case.learning_epochs, scored=True)[0]["records"]
            session.order("finish")
            return [
                {split: record[split].get("roc_auc", record[split]["accuracy"]) for split in ("val", "test")}
                | {
                    "row_bytes": np.sum(record["row_bytes"]),
                    "slow_bytes": _across(record["row_bytes"], NETWORKS[SHAPED].far),
                }
                for record in records
            ]

        def slowed(policy: Any, far: tuple[int, ...]) -> list[dict[str, float]]:
            before = replace(CLUSTERS["uniform"], far=far, trunk_mbit=1000)
            order, _ = case.order(profiled(before)[0], Variant(CacheSettings(policy=policy)))
            session.emulation.wire(before)
            session.order("start", **order)
            with session.emulation.slowed(before):
                records = session.order("epochs", number=EPOCHS_BEFORE)[0]["records"]
                session.emulation.limit_trunk(before.trunk_mbit // 10)
                records += session.order("epochs", number=EPOCHS_AFTER)[0]["records"]
            session.order("finish")
            return [
                {
                    "seconds": record["seconds"],
                    "share": _across(record["cache_rows"], far) / np.sum(record["cache_rows"]),
                    "sent": _across(record["row_bytes"], far),
                }
                for record in records
            ]

        for network in NETWORKS if "halograph" in studies else ():
            self._once(f"time/halograph/{ALL}/{network}/{name}", partial(timed, NETWORKS[network], Variant()))
        for seed in case.seeds if "halograph" in studies else ():
            self._once(f"scores/exact/{seed}/{name}", partial(learned, APPROXIMATE["exact"], seed))
        for label, variant in ON_UNIFORM.items() if "uniform" in studies else ():
            self._once(f"uniform/{label}/{name}", partial(timed, CLUSTERS["uniform"], variant))
        if model == "sage":
            for left_out, variant in WITHOUT.items() if "contributions" in studies else ():
                self._once(f"time/halograph/{left_out}/{SHAPED}/{name}", partial(timed, NETWORKS[SHAPED], variant))
            for label, variant in {ALL: Variant(), "pipelining": WITHOUT["pipelining"]}.items():
                if "latency" in studies:
                    self._once(f"latency/{label}/{name}", partial(timed, DISTANT, variant))
            if "slowdown" in studies and folder.name == self._options.slowdown_on:
                for (behind, far), policy in product(SLOWED.items(), ("auto", "lookahead")):
                    self._once(f"slowdown/{behind}/{policy}", partial(slowed, policy, far))
            seeds = range(3 if "approximate" in studies and folder.name != DENSE else 0)
            for (label, variant), seed in product(APPROXIMATE.items(), seeds):
                self._once(f"scores/{label}/{seed}/{name}", partial(learned, variant, seed))

    def _theirs(self, folder: Path) -> None:
        peer = Peer(folder, self._options.workspace / "distdgl" / folder.name)

        def train(orders: Orders, model: str, epochs: int, seed: int = 0, saved: str | None = None) -> list[Any]:
            case, train = self._case(folder, model), asdict(replace(SETTINGS, seed=seed))
            weights = str(case.first_weights(seed))
            return orders.order(
                "train", kind=model, weights=weights, train=train, steps=case.steps, epochs=epochs, saved=saved
            )

        def timed(emulation: Emulation, orders: Orders, network: str, model: str) -> dict[str, Any]:
            case = self._case(folder, model)
            emulation.wire(NETWORKS[network])
            with emulation.slowed(NETWORKS[network]):
                answers = train(orders, model, case.warm_epochs + case.timed_epochs)
            return _timing(answers, case) | {"planning": peer.planning_seconds, "profiling": 0}

        def learned(emulation: Emulation, orders: Orders, model: str, seed: int) -> list[dict[str, float]]:
            case = self._case(folder, model)
            emulation.wire(NETWORKS[UNSHAPED])
            with tempfile.TemporaryDirectory(dir=self._scratch) as saved:
                train(orders, model, case.learning_epochs, seed, saved)
                files = [Path(saved, f"{epoch}.safetensors") for epoch in range(case.learning_epochs)]
                return [peer.scores(model, case.first_weights(seed), file) for file in files]

        for samplers in (0, 1):
            work: dict[str, Any] = {}
            for model in self._options.models:
                name = f"{folder.name}/{model}"
                work |= {
                    f"time/distdgl/{samplers}/{n}/{name}": partial(timed, network=n, model=model) for n in NETWORKS
                }
                for seed in self._case(folder, model).seeds if samplers == 0 else ():
                    work[f"scores/distdgl/{seed}/{name}"] = partial(learned, model=model, seed=seed)
            if not work.keys() <= self.results.keys():
                with peer.running(samplers) as running:
                    for key, measure in work.items():
                        self._once(key, partial(measure, *running))


def _timed(session: Session, shape: Shape, measure: Callable[[], Any]) -> dict[str, Any]:
    session.emulation.wire(shape)
    with session.emulation.slowed(shape):
        began = time.perf_counter()
        return {"found": measure(), "seconds": time.perf_counter() - began}


def _timing(answers: list[Any], case: Case) -> dict[str, Any]:
    """Means over the timed epochs, since work that runs ahead blurs where one ends."""
    changes = np.diff([answer["readings"] for answer in answers], axis=1)  # [ranks, epochs, seconds and bytes]
    seconds, sent = changes[..., 0].mean(axis=0), changes[..., 1].sum(axis=0)
    warm = case.warm_epochs
    return {"seconds": seconds[warm:].mean(), "bytes": sent[warm:].mean(), "warm_seconds": seconds[:warm].tolist()}


def _across(table: list[list[float]], far: tuple[int, ...]) -> float:
    """The sum over the pairs of workers that the trunk lies between."""
    side = np.isin(np.arange(len(table)), far)
    return float(np.sum(table, where=side != side[:, None]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=STUDIES, help="none prints the report only")
    parser.add_argument("--slowdown-on", default=DENSE, help="the graph on which a link is slowed in mid-run")
    parser.add_argument("--no-dense", action="store_true", help="leave out the generated graph with dense features")
    options = parse_options(parser, "build/benchmarks/sampled")
    options.graphs += [] if options.no_dense else [dense_graph(options.workspace / "graphs")]
    with emulating() as stack:
        benchmark = Benchmark(options, stack)
        benchmark.run()
    print(report(benchmark.results))


if __name__ == "__main__":
    main()
