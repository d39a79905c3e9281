"""What a run adds to the two UIs as it goes, beyond its metrics."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from halograph.flows.data_report import report_markdown
from halograph.storage.graph import StoredGraph

if TYPE_CHECKING:
    from halograph.flows.context import Run


def show_data(run: "Run", graph: StoredGraph) -> None:
    run.artifacts.markdown("data", report_markdown(graph))


def show_training(run: "Run", history: Sequence[Mapping[str, Any]]) -> None:
    """Called with each epoch's record once training has ended."""


def show_result(run: "Run") -> None:
    """Called last in a run that succeeded, when `run.result` is complete and the tracker closed."""
