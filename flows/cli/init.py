"""`halograph init`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def init(
    edges: Annotated[str, Argument(metavar="EDGES", help="The edge table: a file, folder, pattern or URL.")],
    nodes: Annotated[str | None, Argument(metavar="[NODES]", help="The node table, with features and labels.")] = None,
    output: Annotated[Path, Option(metavar="FILE", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Look at the files, and write a short job file for them."""
    from halograph.flows.config.first_job import write_job

    job = shlex.quote(str(write_job(edges, nodes, output)))
    print(f"Wrote {job}. Check the data with `halograph validate {job}`, and train with `halograph run {job}`.")
