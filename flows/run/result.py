"""What a run found and made. Reports read these types; the JSON is rendered from them last, and never read back."""

import statistics
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from halograph.flows.reports.epochs import epoch_metrics
from halograph.flows.run.comparison import Comparison
from halograph.flows.run.plan_summary import PlanSummary
from halograph.flows.tracking.champion import Verdict
from halograph.storage.assignment import Account, Metrics, Sameness
from halograph.storage.graph import DEGREE_COLUMN, VAL, StoredGraph
from halograph.storage.pairs import LINKS, NODES, Unit
from halograph.storage.quoting import finite
from halograph.trainer.objectives.base import Objective, Score, Threshold

_TO_IMPROVE = "More feature columns or `halograph tune` may give a better one."
_TO_IMPROVE_LINKS = "`halograph tune` may give a better one, or `model.type: auto` if the job names another type."


@dataclass(frozen=True)
class GraphCounts:
    nodes: int
    edges: int
    features: int
    classes: int

    @classmethod
    def of(cls, graph: StoredGraph) -> Self:
        """Pair tasks and typed graphs pass messages both ways, so their edges are counted as the user's rows."""
        if graph.unit == NODES and graph.schema is None:
            return cls(graph.num_nodes, graph.num_edges, graph.raw_width, len(graph.classes))
        read, tables = graph.report["edges"], graph.node_tables
        features = sum(each.raw_width for each in tables if each.columns and each.columns[0]["name"] != DEGREE_COLUMN)
        return cls(graph.num_nodes, read["rows"] - read["dangling"] - read["without_id"], features, len(graph.classes))

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in vars(self).items() if count or name != "classes")


@dataclass(frozen=True)
class SplitMetrics:
    """Either is empty where its split has no example."""

    val: Metrics
    test: Metrics

    def flat(self) -> Metrics:
        return {f"{split}_{name}": value for split, metrics in vars(self).items() for name, value in metrics.items()}


@dataclass(frozen=True)
class Evaluation:
    model: SplitMetrics
    baselines: dict[str, SplitMetrics]
    shown: tuple[Score, ...]  # the scores that people are shown, of those that either split has
    headline: Score | None  # the one that selects; None without validation examples
    threshold: Threshold | None = None
    sameness: Sameness | None = None
    comparison: Comparison | None = None  # of a new model, if validation can tell a better model from a worse
    unit: Unit = NODES  # what an example is
    ranking: dict[str, Any] | None = None  # these two are for links, and as in an `Account`
    search: dict[str, Any] | None = None

    @classmethod
    def of(cls, account: Account, objective: Objective) -> Self:
        return cls(
            SplitMetrics(account.val, account.test),
            {name: SplitMetrics(**by_split) for name, by_split in account.baselines.items()},
            objective.shown_among(account.val | account.test),
            objective.selects_by(account.val) if account.val else None,
            objective.threshold,
            account.sameness,
            unit=objective.unit,
            ranking=account.ranking,
            search=account.search,
        )

    def compared(self, trees: dict[str, SplitMetrics], objective: Objective, graph: StoredGraph) -> Self:
        """With the trees among its baselines, and how the model stands against them all."""
        baselines, comparison = self.baselines | trees, None
        if self.headline and objective.why_validation_cannot_tell(graph) is None:
            rivals, examples = {name: x.val for name, x in baselines.items()}, int(objective.members(graph, VAL).sum())
            comparison = Comparison.of(self.headline, self.model.val, rivals, examples)
        return replace(self, baselines=baselines, comparison=comparison)

    @property
    def weakness(self) -> str | None:
        """Why `registry.weak_model` applies to this model, if it does."""
        if self.comparison and self.comparison.loses:
            return self.comparison.loses
        return self.sameness["finding"] if self.sameness and not self.sameness["still_ranks"] else None

    def warnings(self) -> list[str]:
        found, advice = [], _TO_IMPROVE_LINKS if self.unit == LINKS else _TO_IMPROVE
        if self.comparison and self.comparison.loses:
            found.append(f"The model does not beat the best baseline: {self.comparison.loses}. {advice}")
        if same := self.sameness:
            found.append(f"The model predicts nearly one value: {same['finding']}. {same['advice'] or advice}")
        return found


@dataclass(frozen=True)
class TrainingSummary:
    losses: list[float]  # by epoch
    best_epoch: int  # counted from 1
    epoch_seconds: float
    epoch_bytes: float
    cache_hit_rate: float | None
    epoch_with_validation_seconds: float | None = None  # None where no validation was timed

    @classmethod
    def of(cls, account: Account) -> Self:
        steady = [epoch_metrics(record) for record in account.history[1:] or account.history]  # the first warms up
        rates = [epoch["epoch/cache_hit_rate"] for epoch in steady if "epoch/cache_hit_rate" in epoch]
        seconds, validation = statistics.median(x["epoch/seconds"] for x in steady), _validation_seconds(account)
        return cls(
            [record["loss"] for record in account.history],
            account.best_epoch + 1,
            seconds,
            statistics.median(epoch["epoch/bytes_sent"] for epoch in steady),
            statistics.mean(rates) if rates else None,
            None if validation is None else seconds + validation,
        )

    def metrics(self) -> Metrics:
        return {name: value for name, value in vars(self).items() if name != "losses" and value is not None}

    def beside(self, plan: PlanSummary) -> dict[str, tuple[float, float]]:
        """(predicted, measured) by metric, where there are both."""
        pairs = {
            "epoch_seconds": (plan.predicted_epoch_seconds, self.epoch_seconds),
            "epoch_bytes": (plan.predicted_epoch_bytes, self.epoch_bytes),
            "cache_hit_rate": (plan.predicted_hit_rate, self.cache_hit_rate),
        }
        return {name: (predicted, measured) for name, (predicted, measured) in pairs.items() if predicted and measured}

    def errors_of(self, plan: PlanSummary) -> Metrics:
        """Predicted over measured, less 1. For the hit rate, which is a share already, their difference."""
        return {
            f"{name}_error": predicted - measured if name == "cache_hit_rate" else predicted / measured - 1
            for name, (predicted, measured) in self.beside(plan).items()
        }

    def __str__(self) -> str:
        whole = self.epoch_with_validation_seconds
        validated = "" if whole is None else f" ({whole:.3g} s with validation)"
        return f"{len(self.losses)} epochs of {self.epoch_seconds:.3g} s{validated}; kept epoch {self.best_epoch}"


def _validation_seconds(account: Account) -> float | None:
    """The median validation, shared among the epochs. The first builds what the others reuse."""
    timed = [record["validation_seconds"] for record in account.history if "validation_seconds" in record]
    if not timed:
        return None
    # The epochs of an earlier release's checkpoint were validated, and not timed.
    validated = sum(bool(record["val"]) or "validation_seconds" in record for record in account.history)
    return statistics.median(timed[1:] or timed) * validated / len(account.history)


@dataclass(frozen=True)
class ModelOutcome:
    """A registered model: the one that scored, or the one that the run made, with what became of it."""

    name: str
    version: int
    champion: bool | None = None
    reason: str | None = None

    def __str__(self) -> str:
        fate = "" if self.champion is None else f", {'now' if self.champion else 'not'} the champion: {self.reason}"
        return f"{self.name} version {self.version}{fate}"


@dataclass(frozen=True)
class StageOutcome:
    reused: bool
    seconds: float


@dataclass(frozen=True)
class Outcome:
    """What a flow's steps made."""

    graph: GraphCounts
    plan: PlanSummary
    evaluation: Evaluation | None = None
    training: TrainingSummary | None = None
    predictions: str | None = None  # a path or URL
    model: ModelOutcome | None = None
    verdict: Verdict | None = None  # on a new model, which is registered once the run has ended well
    chosen: dict[str, Any] | None = None  # by dotted key, what `model.type: auto` decided
    embeddings: str | None = None  # a path or URL, where they are no column of the predictions

    @property
    def metrics(self) -> Metrics:
        scores = self.evaluation.model.flat() if self.evaluation else {}
        return scores | (self.training.metrics() if self.training else {})


@dataclass(frozen=True, kw_only=True)
class Result(Outcome):
    """An outcome, and how the run went."""

    stages: dict[str, StageOutcome]
    warnings: list[str]
    tracking_uri: str
    mlflow_run_id: str | None

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints, and `halograph.flows.run` returns."""
        plan = self.plan.to_json()
        result = {
            "graph": asdict(self.graph),
            "stages": {name: asdict(stage) for name, stage in self.stages.items()},
            "workers": plan.pop("workers"),
            "plan": plan | (self.training.errors_of(self.plan) if self.training else {}),
            "mlflow": {"tracking_uri": self.tracking_uri, "run_id": self.mlflow_run_id},
        }
        baselines = self.evaluation.baselines if self.evaluation else {}
        comparison = self.evaluation and self.evaluation.comparison
        threshold = self.evaluation and self.evaluation.threshold
        where_present = {
            "loss": self.training and self.training.losses,
            "metrics": self.evaluation and self.metrics,
            "baselines": {name: metrics.flat() for name, metrics in baselines.items()} or None,
            "chosen": self.chosen or None,
            "graph_helped": comparison and comparison.graph_helped,
            "threshold": threshold and asdict(threshold),
            "ranking": self.evaluation and self.evaluation.ranking,
            "search": self.evaluation and self.evaluation.search,
            "predictions": self.predictions,
            "embeddings": self.embeddings,
            "model": self.model and {key: value for key, value in vars(self.model).items() if value is not None},
            "warnings": self.warnings or None,
        }
        return dict(finite(result | {key: value for key, value in where_present.items() if value is not None}))
