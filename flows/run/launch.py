"""Starts a flow from this process, with a Prefect server for it to report to."""

import gc
import importlib
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from halograph.flows.run.request import Caller, Request, needs_ranks
from halograph.flows.services.prefect_server import prefect_api
from halograph.tasks.cluster.collector import uncollected
from halograph.tasks.cluster.local import LocalMachine, local_machine

if TYPE_CHECKING:
    from halograph.flows.run.result import Result

Command = Literal["run", "plan", "predict"]
PLOTTING = ("halograph.flows.reports.two_class_plots", "matplotlib.backends.backend_agg")


def launch(command: Command, request: Request, caller: Caller | None = None, **options: Any) -> "Result":
    request.load_job()  # a mistake in it should not wait for a server
    with serving(command, request) as machine:
        from halograph.flows.run.prefect_flow import run_as_flow  # now: Prefect reads its settings as it is imported

        return run_as_flow(command, request, replace(caller or Caller(), machine=machine), **options)


@contextmanager
def serving(command: str, request: Request) -> Iterator[LocalMachine | None]:
    """Within this, flows have their Prefect server. Give each one the machine that is yielded, in its `Caller`."""
    site = request.load_site()

    def import_flows() -> None:
        importlib.import_module("halograph.flows.run.prefect_flow")

    with ExitStack() as stack:
        stack.enter_context(_unwinding_on_sigterm())
        machine = stack.enter_context(local_machine(site, PLOTTING if command in ("run", "compare") else ()))
        stack.callback(gc.unfreeze)  # a calling program's own objects are frozen with ours
        with uncollected():
            stack.enter_context(prefect_api(site, meanwhile=import_flows))
            if machine and needs_ranks(command, site):
                machine.ranks.warm()  # no sooner: with the workers' imports, it would take a small machine from ours
            import_flows()
        yield machine


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Prefect passes the signal on to the handler before its own, and the default would end us before our records."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
