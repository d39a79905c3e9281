"""`halograph demo`."""

from halograph.flows.cli.options import AsJson, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption
from halograph.flows.cli.run import run


def demo(
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline on a generated graph, with two workers."""
    from halograph.flows.config.demo import write_demo
    from halograph.flows.config.job_file import load_site
    from halograph.flows.run.workspace import Workspace
    from halograph.tasks.cluster.gpus import find_gpus

    place = load_site(site, workspace, workers, scheduler)
    if not place.workers and not place.scheduler:
        workers = 1 if len(find_gpus().usable) == 1 else 2
    job = write_demo(Workspace.create(place).root / "demo")
    run(job, workspace, workers, scheduler, site, overrides, None, as_json)
