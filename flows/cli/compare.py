"""`halograph compare`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option

from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption
from halograph.storage.quoting import for_json


def compare(
    job: JobFile,
    vary: Annotated[
        list[str], Option(metavar="KEY=A,B", help="A job key and its values, as in model.type=gcn,sage. Repeatable.")
    ],
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Run every combination of some settings, and print a table. The champion and predict.path are left alone."""
    from halograph.flows.reports.terminal import print_table
    from halograph.flows.run import compare as comparison
    from halograph.flows.run.request import Request

    variants = comparison.variants_of(Request.of(job, overrides, date, workspace, workers, scheduler, site), vary)
    with redirect_stdout(sys.stderr):
        trials, failure = comparison.compare(variants)
    if as_json:
        print(for_json({"runs": [trial.to_json() for trial in trials]}))
    else:
        print()
        print_table(*comparison.table_of(trials))
    if failure:
        raise failure
