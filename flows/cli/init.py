"""`halograph init`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_FILES = (
    "The edge table, and any tables of nodes and of labels: files, folders, patterns or URLs. Or several related "
    "tables, or their folder."
)
_TARGET = "Among related tables: the file of examples with their labels, or the name of the table to learn."
_TASK = (
    "What to learn, such as link_prediction, edge_classification or edge_regression. "
    "Default: what the nodes' labels suggest."
)


def init(
    files: Annotated[list[str], Argument(metavar="FILE...", help=_FILES)],
    task: Annotated[str | None, Option(metavar="T", help=_TASK)] = None,
    node_id: Annotated[str | None, Option("--id", metavar="C", help="The column of node ids.")] = None,
    label: Annotated[str | None, Option(metavar="C", help="The column to predict.")] = None,
    target: Annotated[str | None, Option(metavar="FILE_OR_TYPE", help=_TARGET)] = None,
    output: Annotated[Path, Option(metavar="FILE", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Look at the files, and write a short job file for them."""
    from halograph.flows.config.first_job import NO_TARGET, write_job
    from halograph.storage.quoting import for_terminal
    from halograph.tasks.ingest.survey.proposal import Choices

    written = write_job(files, output, Choices(task, node_id, label, target))
    job = shlex.quote(str(written))
    text = written.read_text(encoding="utf-8")
    first = "Name its target, check" if NO_TARGET in text else "Check"
    print(for_terminal(text.partition("\n")[2]))
    print(f"Wrote {job}. {first} the data with `halograph validate {job}`, and train with `halograph run {job}`.")
