"""The `halograph` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import io
import os
import sys
import traceback
from gc import freeze

import typer

from halograph.flows.cli import (
    compare,
    demo,
    doctor,
    explain,
    gc,
    init,
    plan,
    predict,
    run,
    schedule,
    tune,
    ui,
    validate,
    worker,
)
from halograph.storage.errors import InputError, RunError
from halograph.storage.quoting import for_terminal

app = typer.Typer(
    help="Retrain graph neural networks on a schedule, on the machines you have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    init.init,
    validate.validate,
    plan.plan,
    run.run,
    compare.compare,
    tune.tune,
    predict.predict,
    explain.explain,
    schedule.schedule,
    ui.ui,
    worker.worker,
    doctor.doctor,
    gc.gc,
):
    app.command()(command)


def main() -> None:
    """Exit 2 for bad input or settings and 1 for any other failure. Only a fault in Halograph shows a traceback."""
    from halograph.flows.services.proxies import loopback_exemption
    from halograph.tasks.cluster.processes import NO_TELEMETRY

    os.environ.update(NO_TELEMETRY | loopback_exemption())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name that the locale lacks must not fail a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, RunError, OSError) as error:
        print(for_terminal(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception:
        print(for_terminal(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
    finally:
        freeze()  # or Python would spend a second on collecting what the system is about to free
