"""`halograph tune`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option

from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption
from halograph.flows.tuning.budget import DEFAULT_MINUTES, DEFAULT_TRIALS, Budget
from halograph.storage.quoting import for_json

_TRIALS_HELP = (
    "Stop when the search has N trials, with those of earlier commands. "
    f"Without this or --minutes: {DEFAULT_TRIALS} trials or {DEFAULT_MINUTES:g} minutes."
)
_SHARED_KEYS = ("graph", "stages", "chosen", "mlflow", "warnings")  # of a run's result


def tune(
    job: JobFile,
    trials: Annotated[int | None, Option(metavar="N", help=_TRIALS_HELP)] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Stop after M minutes, even within a trial.")] = None,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Search for better settings by validation score, and write them as JOB.tuned.yaml. Run it again to go on."""
    budget = Budget.of(trials, minutes)  # its clock starts here

    from halograph.flows.config.job_file import checked_date
    from halograph.flows.reports.terminal import progress_display
    from halograph.flows.run.launch import serving
    from halograph.flows.run.request import Caller, Request
    from halograph.flows.tuning.report import print_findings
    from halograph.flows.tuning.space import check_keys
    from halograph.flows.tuning.tuned_file import TunedFile

    request = Request.of(job, overrides, checked_date(date), workspace, workers, scheduler, site)
    check_keys(request.load_job())  # a mistake should not wait for a server
    tuned = TunedFile.of(request)
    with redirect_stdout(sys.stderr), progress_display() as display, serving("tune", request) as machine:
        from halograph.flows.tuning import flow  # now: Prefect reads its settings as it is imported

        result, findings = flow.tune(request, budget, tuned, Caller(display, machine=machine))
    if as_json:
        print(for_json(findings.to_json() | {key: v for key, v in result.to_json().items() if key in _SHARED_KEYS}))
    else:
        print_findings(findings)
