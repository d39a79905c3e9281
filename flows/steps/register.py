"""The last step of training: package the model, and decide whether it is to be the champion."""

from halograph.flows.pyfunc import package_model
from halograph.flows.run.context import Run
from halograph.flows.steps.train import Trained
from halograph.flows.tracking.champion import Verdict, decide
from halograph.storage.checksums import write_sealed
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import LINKS
from halograph.tasks.ingest.guard import row_counts
from halograph.tasks.train import model_card
from halograph.trainer.objectives import objective_of


def register(run: Run, graph: StoredGraph, trained: Trained, *, trial: bool) -> Verdict:
    """The verdict is carried out when the run has ended well."""
    source = model_card.model_source(run.job.model)
    config = {"top_k": run.job.predict.top_k, "search": run.job.predict.search} if graph.unit == LINKS else None
    package_model(trained.assignment.model, run.folder / "model", source, run.job_folder, config)
    run.tracker.artifact(run.folder / "model")
    if trial:
        return Verdict(False, "it was trained for a comparison", None)
    objective, val = objective_of(trained.assignment.card().target), trained.evaluation.model.val
    score = objective.why_validation_cannot_tell(graph) or objective.selects_by(val)
    return decide(val, score, trained.champion, run.job.registry, trained.evaluation.weakness, objective.unit)


def remember_counts(run: Run, graph: StoredGraph) -> None:
    """For `data.max_shrink`, once the data has passed every guard."""
    write_sealed(run.workspace.last_good(run.job.name), row_counts(graph))
