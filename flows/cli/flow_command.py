"""What the commands that run a flow share."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halograph.storage.quoting import for_json

if TYPE_CHECKING:
    from halograph.flows.run.launch import Command


def carry_out(command: "Command", as_json: bool, *options: Any, **parameters: Any) -> None:
    from halograph.flows.reports.terminal import progress_display
    from halograph.flows.run.launch import launch
    from halograph.flows.run.request import Caller, Request
    from halograph.flows.run.workspace import Workspace

    request = Request.of(*options)
    request.load_job()  # a mistake in it is all that needs saying
    with redirect_stdout(sys.stderr), progress_display() as display:  # whatever a library prints is not the result
        result = launch(command, request, Caller(display), **parameters)
    if as_json:
        print(for_json(result.to_json()))
    elif command == "plan":
        from halograph.flows.reports.plan_report import print_plan

        print_plan(result.graph, result.plan)
    else:
        from halograph.flows.reports.summary import print_summary

        workspace = Workspace(Path(request.load_site().workspace))
        print_summary(result, workspace.root, workspace.running_servers())
