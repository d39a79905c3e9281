"""`halograph doctor`."""

import json

from halograph.flows.cli.options import AsJson, Scheduler, SiteFile, Workers, WorkspaceOption
from halograph.storage.errors import RunError


def doctor(
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """Check each worker: versions, device, network, workspace, one kernel and one collective."""
    from halograph.flows.config.job_file import load_site
    from halograph.flows.services.doctor import examine, print_report

    report = examine(load_site(site, workspace, workers, scheduler))
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report)
    if report["problems"]:
        raise RunError("\n".join(report["problems"]))
