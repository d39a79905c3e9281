"""`halograph doctor`."""

from halograph.flows.cli.options import AsJson, Scheduler, SiteFile, Workers, WorkspaceOption
from halograph.storage.errors import RunError
from halograph.storage.quoting import for_json


def doctor(
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """Check the servers, and each worker: versions, device, network, workspace, one kernel and one collective."""
    from halograph.flows.config.job_file import load_site
    from halograph.flows.services.doctor import examine, print_report

    report = examine(load_site(site, workspace, workers, scheduler))
    if as_json:
        print(for_json(report))
    else:
        print_report(report)
    if report["problems"]:
        raise RunError("\n".join(report["problems"]))
