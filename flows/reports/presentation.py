"""What a run adds to the two UIs as it goes, beyond its metrics."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from halograph.flows.reports import markdown
from halograph.flows.reports.data_report import report_markdown
from halograph.flows.services.servers import USUAL_PORTS, without_user
from halograph.storage.graph import StoredGraph

if TYPE_CHECKING:
    from halograph.flows.run.context import Run

_SCORES = {"accuracy": "Accuracy", "macro_f1": "Macro F1", "roc_auc": "ROC AUC", "pr_auc": "PR AUC"}


def show_data(run: "Run", graph: StoredGraph) -> None:
    run.artifacts.markdown("data", report_markdown(graph), f"{graph.num_nodes:,} nodes, {graph.num_edges:,} edges")
    _link_to_mlflow(run)  # early, as the curves are most wanted while they grow


def show_training(run: "Run", history: Sequence[Mapping[str, Any]]) -> None:
    """Called with each epoch's record once training has ended."""
    from halograph.flows.reports.plots import figures_of, save_figures

    if len(history) < run.job.train.epochs:
        run.artifacts.progress(1, f"stopped early, after {len(history)} epochs")
    names = [worker["name"] for worker in run.result["workers"]]
    try:
        save_figures(figures_of(history, names, run.result["plan"].get("predicted_hit_rate")), run.folder / "plots")
    except Exception as error:  # hours of training must not be lost for a picture
        run.warn(f"The plots could not be drawn: {error}")
    else:
        run.tracker.artifact(run.folder / "plots")


def show_result(run: "Run") -> None:
    """Called last in a run that succeeded, when `run.result` is complete and the tracker closed."""
    _link_to_mlflow(run)
    metrics = run.result.get("metrics", {})
    headlines = [f"{name} {metrics[name]:.4f}" for name in ("val_roc_auc", "val_accuracy") if name in metrics]
    run.artifacts.markdown("result", result_markdown(run.result), next(iter(headlines), "What the run made"))


def result_markdown(result: Mapping[str, Any]) -> str:
    metrics, facts = result.get("metrics", {}), {}
    if model := result.get("model"):
        facts["Model"] = f"{model['name']} version {model['version']}"
        if "champion" in model:
            facts["Model"] += f", {'now' if model['champion'] else 'not'} the champion: {model['reason']}"
    if "loss" in result:
        epochs = f"{len(result['loss'])} epochs of {metrics['epoch_seconds']:.3g} s"
        facts["Training"] = f"{epochs}; kept epoch {metrics['best_epoch']}"
    facts["Workers"] = ", ".join(f"{worker['name']} ({worker['nodes']:,} nodes)" for worker in result["workers"])
    if "predictions" in result:
        facts["Predictions"] = without_user(result["predictions"])
    scores = [
        [title, *(f"{metrics[key]:.4f}" if key in metrics else "" for key in (f"val_{name}", f"test_{name}"))]
        for name, title in _SCORES.items()
        if f"val_{name}" in metrics or f"test_{name}" in metrics
    ]
    stages = [
        [name, "reused" if stage["reused"] else "done", f"{stage['seconds']:.1f}"]
        for name, stage in result["stages"].items()
    ]
    sections = {
        "Result": "\n".join(f"- **{title}:** {_plain(text)}" for title, text in facts.items()),
        "Scores": scores and markdown.table(["Score", "Validation", "Test"], scores),
        "Warnings": "\n".join(f"- {_plain(warning)}" for warning in result.get("warnings", ())),
        "Stages": markdown.table(["Stage", "Outcome", "Seconds"], stages),
    }
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text) + "\n"


def _link_to_mlflow(run: "Run") -> None:
    state = run.tracker.state
    if run.site.tracking_uri:
        # In a container, the address that a run writes to is not one that a browser can reach.
        base = os.environ.get("HALOGRAPH_MLFLOW_UI") or run.site.tracking_uri
    elif not (base := run.workspace.running_servers().get("mlflow", "")):
        base = f"http://127.0.0.1:{USUAL_PORTS['mlflow']}"  # where `halograph ui` will be, when this is read there
    if state["run_id"] and base.startswith("http"):
        url = f"{without_user(base)}/#/experiments/{state['experiment_id']}/runs/{state['run_id']}"
        run.artifacts.link("mlflow", f"{url}?workflowType=machine_learning", "This run in MLflow")


def _plain(text: str) -> str:
    """Paths and messages must not be taken for Markdown or HTML."""
    return re.sub(r"([\\`*_<\[])", r"\\\1", text).replace("\n", " ")
