"""`halograph gc`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from halograph.flows.cli.options import AsJson, SiteFile, WorkspaceOption
from halograph.storage.errors import InputError
from halograph.storage.settings.fields import require


def gc(
    days: Annotated[
        float, Option(metavar="N", help="Keep stages, checkpoints and studies used in the last N days.")
    ] = 7,
    run_days: Annotated[
        float | None,
        Option(metavar="N", help="Also remove runs' folders, with their predictions and logs, after N days."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
    workspace: WorkspaceOption = None,
    site: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """Free old stages, checkpoints and studies, and what dead runs left. Registered models always stay."""
    from rich.filesize import decimal

    from halograph.flows.config.job_file import load_site
    from halograph.flows.reports.terminal import print_table
    from halograph.flows.run.garbage import collect
    from halograph.flows.run.workspace import Workspace
    from halograph.storage.quoting import for_json

    require(0 <= days < math.inf, "--days", days, "at least 0")
    require(run_days is None or 0 <= run_days < math.inf, "--run-days", run_days, "at least 0")
    home = Workspace(Path(load_site(site, workspace).workspace))
    if not (home.runs.is_dir() and home.prefect_home.is_dir()):  # another folder may have `checkpoints` of its own
        raise InputError(f"{home.root} is not a workspace. Name one with --workspace or --site.")
    found = collect(home, days, run_days=run_days, dry_run=dry_run)
    total = sum(garbage.bytes for garbage in found)
    if as_json:
        print(for_json({"removed": [asdict(garbage) for garbage in found], "bytes": total, "dry_run": dry_run}))
    elif found:
        print_table(["kind", "folder", "size"], [[each.kind, each.path, decimal(each.bytes)] for each in found])
        print(f"\n{'Would free' if dry_run else 'Freed'} {decimal(total)}.")
    else:
        print("Nothing to free.")
