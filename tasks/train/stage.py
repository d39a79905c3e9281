"""The train stage: one rank on each worker, from the last checkpoint of the same job and data if there is one."""

import hashlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from halograph.storage.assignment import Account, Assignment
from halograph.storage.checkpoints import latest_checkpoint
from halograph.storage.checksums import Damaged
from halograph.storage.errors import RunError
from halograph.storage.files import locked
from halograph.storage.graph import StoredGraph
from halograph.storage.model import FEATURES_ALONE, WEIGHTS, ModelCard
from halograph.storage.settings.fields import identifying
from halograph.storage.settings.job import Job
from halograph.storage.stages import fingerprint, verify_stage
from halograph.tasks.cluster.connection import Member
from halograph.tasks.cluster.launcher import Launcher
from halograph.tasks.train.model_card import model_source
from halograph.trainer.model.label_inputs import store_known_labels
from halograph.trainer.objectives import objective_of
from halograph.trainer.requests import RunAssignment

# These change how fast a result comes, and not what it is. Nor do the workers, ordering, mapping or exact caching.
SPEED_ONLY = ("backend", "timeout", "restarts", "checkpoint_seconds")


def training_identity(job: Job, graph: StoredGraph, card: ModelCard, warm_start: Path | None) -> str:
    """Equal for two runs exactly when one may continue the other."""
    settings = {key: value for key, value in identifying(job.train).items() if key not in SPEED_ONLY}
    if isinstance(job.train.class_weights, dict):
        settings["class_weights"] = {str(name): weight for name, weight in job.train.class_weights.items()}
    if job.mode == "sampled" and (job.cache.embedding_max_age or job.cache.lossy_below):
        settings["approximate"] = job.cache.embedding_max_age, job.cache.lossy_below
    if threshold := objective_of(card.target).threshold:  # one that holds from the start chooses the epoch to keep
        settings["threshold"] = threshold.probability
    start = warm_start and hashlib.sha256((warm_start / WEIGHTS).read_bytes()).hexdigest()
    source = model_source(job.model)
    code = source and hashlib.sha256(b"".join(path.read_bytes() for path in _code_files(job, source))).hexdigest()
    parts = [job.name, graph.fingerprints, job.model, code, card.transform.to_json(), settings, start]
    if card.inputs != FEATURES_ALONE or card.edge_transform:  # only then, so that older checkpoints keep their names
        parts += [asdict(card.inputs), card.edge_transform and card.edge_transform.to_json()]
    return fingerprint([*parts, card.types.to_json()] if card.types else parts)


def _code_files(job: Job, source: Path) -> list[Path]:
    """The file of a user's class, and then the rest of its package, where its layers may be defined."""
    package = sys.modules[job.model.type.partition(":")[0].partition(".")[0]]
    files = {path for folder in getattr(package, "__path__", ()) for path in Path(folder).rglob("*.py")}
    return [source, *sorted(files - {source})]


@contextmanager
def checkpoint_folder(shared: Path, private: Path) -> Iterator[Path]:
    """`shared`, unless a twin of this run is using it. It is emptied only if the block succeeds."""
    with locked(shared.with_suffix(".lock"), wait=False) as alone:
        folder = shared if alone else private
        yield folder
        shutil.rmtree(folder, ignore_errors=True)


def train(assignment: Assignment, launcher: Launcher, members: Sequence[Member]) -> Account:
    """Rank 0's account of the training. The ranks also score their nodes, as they hold the features already."""

    def warn(message: str) -> None:
        launcher.on_event({"kind": "warning", "message": message})

    store_known_labels(assignment.model, StoredGraph.open(assignment.graph))
    resume = assignment.checkpoints and latest_checkpoint(assignment.checkpoints, warn)
    if resume:
        launcher.on_event({"kind": "resume", "checkpoint": str(resume)})
    shutil.rmtree(assignment.scores, ignore_errors=True)  # a failed attempt's may be of another partition
    return run_assignment("train", replace(assignment, resume=resume), launcher, members)


def run_assignment(purpose: str, assignment: Assignment, launcher: Launcher, members: Sequence[Member]) -> Account:
    """Ranks read their stages for hours after those were verified. So whatever came of it, they are verified again."""
    try:
        account = Account(**launcher.run(purpose, RunAssignment(assignment), members)[0])
    except RunError:
        _verify_stages(assignment)
        raise
    _verify_stages(assignment)
    return account


def _verify_stages(assignment: Assignment) -> None:
    stages = [folder for folder in (assignment.graph, assignment.partition, assignment.cache) if folder]
    for index, folder in enumerate(stages):
        try:
            verify_stage(folder)
        except Damaged as damage:
            # These may have been made from the damage, and their own checksums would not show it.
            for derived in filter(None, [*stages[index + 1 :], assignment.checkpoints]):
                shutil.rmtree(derived, ignore_errors=True)
            raise RunError(
                f"{damage}, and the ranks may have read it like that, so their work is discarded. "
                "Run again, which makes the file anew."
            ) from damage
