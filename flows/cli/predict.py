"""`halograph predict`."""

from typing import Annotated

from typer import Option

from halograph.flows.cli.flow_command import carry_out
from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption

ModelOption = Annotated[str, Option(metavar="NAME@ALIAS", help="A registered model; NAME/VERSION also works.")]
_IDS = "Print these nodes' rows, links or edges, and publish nothing. Quote an id as in CSV. Repeatable."


def predict(
    job: JobFile,
    model: ModelOption,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
    ids: Annotated[list[str] | None, Option(metavar="A,B", help=_IDS)] = None,
) -> None:
    """Score the job's data with a registered model."""
    options = (job, overrides, date, workspace, workers, scheduler, site)
    if not ids:
        carry_out("predict", as_json, *options, model=model)
        return
    from halograph.flows.reports.rows import print_rows
    from halograph.flows.run.few_nodes import predict_ids
    from halograph.flows.run.request import Request
    from halograph.storage.quoting import for_json
    from halograph.tasks.few_nodes.ids import split_ids

    result = predict_ids(Request.of(*options), model, split_ids(ids))
    if as_json:
        print(for_json(result.to_json()))
    else:
        print_rows(result.rows, result.classes, str(result.scoring.model), result.path)
