"""`halograph explain`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption
from halograph.flows.cli.predict import ModelOption


def explain(
    job: JobFile,
    model: ModelOption,
    node_id: Annotated[str, Option("--id", metavar="A", help="The node whose score is explained.")],
    class_name: Annotated[
        str | None, Option("--class", metavar="C", help="The class to explain. Default: the predicted one.")
    ] = None,
    top: Annotated[int, Option(metavar="N", min=1, help="How many entries each ranking has.")] = 10,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="The picture: .png, .svg or .pdf. Default: a PNG in the workspace.")
    ] = None,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Rank the features and neighbours behind one node's score."""
    from halograph.flows.reports.explanation import print_explanation
    from halograph.flows.run.few_nodes import explain_id
    from halograph.flows.run.request import Request
    from halograph.storage.quoting import for_json

    request = Request.of(job, overrides, date, workspace, workers, scheduler, site)
    result = explain_id(request, model, node_id, class_name, top, output)
    if as_json:
        print(for_json(result.to_json()))
    else:
        print_explanation(result.explanation, str(result.scoring.model), str(result.picture))
