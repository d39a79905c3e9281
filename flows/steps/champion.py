"""Readies the champion to be scored beside a new model, and says so when it cannot be."""

from pathlib import Path

from halograph.flows.run.context import Run
from halograph.flows.run.workspace import DOWNLOADS
from halograph.flows.steps.model import survey_features
from halograph.flows.tracking import registry
from halograph.flows.tracking.champion import Champion
from halograph.flows.tracking.store import mlflow_client
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.secrets import without_secrets
from halograph.tasks.train import model_card
from halograph.trainer.objectives import example_unit


def download_champion(run: Run, folder: Path) -> tuple[registry.Registered | None, Champion | None]:
    """The champion's files, or else a champion that says why it has none. The run goes on either way."""
    try:
        client = mlflow_client(run.workspace, run.tracker.state["uri"])
        return registry.fetch_champion(client, run.job.name, folder, run.scratch(DOWNLOADS)), None
    except registry.Unusable as error:
        return None, Champion(error.version, {}, error.reason)
    except Exception as error:
        return None, Champion(None, {}, f"it could not be fetched from MLflow ({without_secrets(str(error))[:200]})")


def fetch_champion(run: Run, graph: StoredGraph) -> tuple[registry.Registered | None, Champion | None]:
    """As `download_champion`, and it must be able to score `graph`."""
    stored, unusable = download_champion(run, run.scratch("champion"))
    if stored is None:
        return None, unusable
    try:
        task = ModelCard.open(stored.folder).target.task
        if example_unit(task) != graph.unit:
            return None, Champion(stored.version, {}, f"it was trained for {task}")
        run.cluster.pool.submit(model_card.ready_to_score, stored.folder, graph, run.job.data.fill).result()
        survey_features(run, graph, ModelCard.open(stored.folder))
    except (InputError, KeyError, TypeError, ValueError) as error:  # the last three: a card that is not one
        return None, Champion(stored.version, {}, str(error).rstrip("."))
    return stored, None


def warn_if_unscored(run: Run, champion: Champion | None) -> None:
    """Unless someone acts, such a champion may keep its alias night after night."""
    if champion is None or not champion.error:
        return
    by_hand = f"move the alias `{registry.CHAMPION}` in MLflow's Model registry"
    if champion.version is None:
        run.monitor.warn(
            f"The champion keeps its alias, as {champion.error}. If MLflow is up, restore the champion's files, "
            f"or {by_hand}."
        )
        return
    problem = f"The champion, version {champion.version}, could not be scored: {champion.error}."
    if run.job.registry.unscorable_champion == "replace":
        run.monitor.warn(problem)
    else:
        run.monitor.warn(
            f"{problem} No new version can replace it while that is so. Put it right, {by_hand}, "
            "or run once with --set registry.unscorable_champion=replace."
        )
