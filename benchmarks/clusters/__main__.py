"""Trains on four emulated clusters, and compares the planned mapping and routes with equal METIS parts.

    sudo .venv/bin/python -m benchmarks.clusters FOLDER...

Each folder holds edges.parquet and nodes.parquet. Results are kept in the workspace as they come, so a run that was
cut short goes on where it stopped, and the steps can be run apart.
"""

import argparse
import math
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, cached_property
from itertools import product
from typing import Any

from benchmarks import machine
from benchmarks.clusters.cases import AUTO, BASELINE, CLUSTERS, MISREAD, OVERESTIMATE, PLANS, Case
from benchmarks.clusters.command import emulating, parse_options
from benchmarks.clusters.report import report
from benchmarks.clusters.session import Session, open_session
from halograph.storage.files import read_json, write_json
from halograph.storage.profile import ClusterProfile
from halograph.storage.stages import StageStore, fingerprint
from halograph.tasks.profile import cluster_of, evened
from halograph.tasks.replan import CHECKED_EPOCHS, Misreading, with_slowness

STEPS = ("profile", "plan", "train", "memory")
TIMED_SECONDS, FEWEST_EPOCHS, MOST_EPOCHS = 1.2, 5, 15


class Benchmark:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        self._path = options.workspace / "results.json"
        self.results: dict[str, Any] = read_json(self._path) if self._path.exists() else {}
        store, pool = stack.enter_context(StageStore(options.workspace)), stack.enter_context(ThreadPoolExecutor(2))
        self._case = cache(lambda folder, model: Case.of(folder, model, store, pool))

    @cached_property
    def _session(self) -> Session:
        return self._stack.enter_context(open_session(self._options.workspace))

    def run(self) -> None:
        options = self._options
        for model, folder, cluster, step in product(options.models, options.graphs, options.clusters, options.steps):
            about = {"cluster": cluster, "graph": folder.name, "model": model}
            cell = self.results.setdefault("cells", {}).setdefault("/".join(about.values()), about)
            if step not in cell:
                print(time.strftime("%X"), step, cluster, folder.name, model, sep="  ", file=sys.stderr)
                cell[step] = getattr(self, f"_{step}")(cell, self._case(folder, model))
                write_json(self._path, self.results)

    def _once(self, key: str, measure: Any) -> Any:
        """For what several cells have in common."""
        shared = self.results.setdefault("shared", {})
        if key not in shared:
            shared[key] = measure()
        return shared[key]

    def _profile(self, cell: dict[str, Any], case: Case) -> dict[str, Any]:
        shape, session, workload = CLUSTERS[cell["cluster"]], self._session, case.workload
        session.emulation.wire(shape)
        with session.emulation.slowed(shape):
            network = self._once(f"network {shape}", lambda: session.order("network")[0])
            key = f"speeds {shape.quotas} {fingerprint(workload)}"
            speeds = self._once(key, lambda: session.speeds(case.workload))
        measured = cluster_of(session.members, [{**speed, **network} for speed in speeds])
        return asdict(evened(measured, [None] * len(speeds)))

    def _plan(self, cell: dict[str, Any], case: Case) -> dict[str, Any]:
        cell["cap"] = self._once(f"cap {cell['graph']} {cell['model']}", case.memory_cap)
        names = list(PLANS) if cell["model"] in self._options.techniques_for else [BASELINE, AUTO]
        return case.plans(ClusterProfile.from_json(cell["profile"]), cell["cap"], names)

    def _train(self, cell: dict[str, Any], case: Case) -> dict[str, Any]:
        self._session.emulation.wire(CLUSTERS[cell["cluster"]])
        self.results["machine"] = machine.summary("torch", "distributed")
        timed: dict[str, Any] = {}
        for plan in cell["plan"].values():
            if _identity(plan) not in timed:  # a technique that the planner declined gives the baseline again
                timed[_identity(plan)] = self._time(cell, plan)
        found = {name: timed[_identity(plan)] for name, plan in cell["plan"].items()}
        cluster = ClusterProfile.from_json(cell["profile"])
        found[AUTO] = self._checked(cell, case, cluster, cell["plan"][AUTO], found[AUTO])
        if cell["cluster"] == "uniform":
            overestimates = {name: 1 / OVERESTIMATE if name == cluster.names[0] else 1.0 for name in cluster.names}
            wrong = with_slowness(cluster, overestimates)
            plan = case.automatic(wrong, cell["cap"])
            found[MISREAD] = self._checked(cell, case, wrong, plan, self._time(cell, plan))
        for name, run in found.items():
            if not math.isclose(run["loss"], found[BASELINE]["loss"], rel_tol=1e-3):
                raise RuntimeError(f"the plan `{name}` gave a loss of {run['loss']}, not {found[BASELINE]['loss']}")
        return found

    def _checked(
        self, cell: dict[str, Any], case: Case, cluster: ClusterProfile, plan: dict[str, Any], run: dict[str, Any]
    ) -> dict[str, Any]:
        """The run, or that of a second plan if its first epochs would have had a job planned again."""
        names = [cluster.names[rank] for rank in plan["ranks"]]
        epochs = [{"seconds": epoch["seconds"], "ranks": epoch} for epoch in run["epochs"][:CHECKED_EPOCHS]]
        misreading = Misreading.found_in(epochs, dict(zip(names, plan["forecast"]["busy_seconds"], strict=True)))
        if misreading is None:
            return run
        corrected = evened(with_slowness(cluster, misreading.slowness), [None] * len(cluster.workers))
        return {**self._time(cell, case.automatic(corrected, cell["cap"])), "first_plan_seconds": run["seconds"]}

    def _time(self, cell: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
        session, emulation, first = self._session, self._session.emulation, plan["ranks"][0]
        loss = session.order("start", assignment=plan["assignment"], ranks=plan["ranks"])[first]
        number = min(max(round(TIMED_SECONDS / plan["forecast"]["epoch_seconds"]), FEWEST_EPOCHS), MOST_EPOCHS)
        before = emulation.trunk_bytes()
        with emulation.slowed(CLUSTERS[cell["cluster"]]):
            epochs = session.order("epochs", number=number)[first]
        return {
            "loss": loss,
            "seconds": statistics.median(epoch["seconds"] for epoch in epochs),
            "trunk_bytes": (emulation.trunk_bytes() - before) / number,
            "row_bytes": epochs[-1]["row_bytes"],
            "forecast": plan["forecast"],
            "epochs": [{"seconds": epoch["seconds"], **epoch["ranks"]} for epoch in epochs],
        }

    def _memory(self, cell: dict[str, Any], case: Case) -> list[int]:
        plan = cell["plan"][AUTO]
        self._session.emulation.wire(CLUSTERS["uniform"])
        peaks = self._session.order("memory", assignment=plan["assignment"], ranks=plan["ranks"])
        return [peaks[rank] for rank in plan["ranks"]]


def _identity(plan: dict[str, Any]) -> str:
    routes = plan["assignment"]["routes"] if plan["techniques"] else None
    return fingerprint([plan["assignment"]["partition"], plan["ranks"], routes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["sage", "gcn"])
    parser.add_argument("--techniques-for", nargs="*", default=["sage"], help="the models to time each technique on")
    parser.add_argument("--clusters", nargs="+", choices=CLUSTERS, default=list(CLUSTERS))
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS, help="none prints the report only")
    options = parse_options(parser, "build/benchmarks/clusters")
    with emulating() as stack:
        benchmark = Benchmark(options, stack)
        benchmark.run()
    print(report(benchmark.results))


if __name__ == "__main__":
    main()
