"""Points Prefect at a server: the site's, the workspace's running one, or a temporary one."""

import os
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager

from halograph.flows.run.workspace import Workspace
from halograph.flows.services.proxies import loopback_exemption, proxy_hint
from halograph.storage.errors import RunError
from halograph.storage.files import locked
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.site import Site
from halograph.tasks.cluster.processes import NO_TELEMETRY, end, log_tail, spawn_python

APP = "halograph.flows.services.prefect_app:create_app"
START_SECONDS = 180  # the first start creates the database, which takes 20 s on two idle cores
ANSWER_SECONDS = 30
REMEDIES = {  # by the words of the client's error
    "CERTIFICATE_VERIFY_FAILED|FileNotFoundError": (
        "Name the authority that signed its certificate in PREFECT_API_SSL_CERT_FILE."
    ),
    "'40[13] ": "Set PREFECT_API_AUTH_STRING to its user:password, or PREFECT_API_KEY for Prefect Cloud.",
    "'40[45] |JSONDecodeError": "The address must be that of its API, which as a rule ends in /api.",
    "proxy URL": "Start the proxy's address in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY with http:// or socks5://.",
}

# Read once, as the libraries are imported. Prefect's messages still reach its UI.
QUIET = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@contextmanager
def prefect_api(site: Site, meanwhile: Callable[[], object] = lambda: None) -> Iterator[str]:
    """Within this, flows report to the yielded address. `meanwhile` runs while a temporary server starts."""
    workspace = Workspace.create(site)
    url = site.prefect_url or ((servers := workspace.running_servers()) and f"{servers['prefect']}/api")
    with ExitStack() as stack:
        stack.enter_context(client_environment(workspace))
        if not url:
            with locked(workspace.lock("prefect-start")):  # two servers must not create the tables at once
                server, url = _start_temporary(workspace)
                stack.callback(end, server, grace_seconds=5)
                meanwhile()
                _await(server, url, workspace)

        if problem := prefect_problem(url):
            raise RunError(problem)

        from prefect.settings import PREFECT_API_URL, temporary_settings

        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        stack.callback(_flush)
        yield url


def client_environment(workspace: Workspace) -> AbstractContextManager[None]:
    """To be entered before Prefect or MLflow is imported."""
    return environment({**NO_TELEMETRY, **QUIET, **loopback_exemption(), "PREFECT_HOME": str(workspace.prefect_home)})


def prefect_problem(url: str) -> str | None:
    """Asks through Prefect's own client, so that its settings for TLS, passwords and headers count as in a run."""
    from prefect import get_client, settings

    impatient = settings.temporary_settings(
        {
            settings.PREFECT_API_URL: url,
            settings.PREFECT_CLIENT_MAX_RETRIES: 0,
            settings.PREFECT_API_REQUEST_TIMEOUT: ANSWER_SECONDS,
        }
    )
    try:
        with impatient, get_client(sync_client=True) as client:
            client.hello().json()  # unlike its health check, this needs the password
    except Exception as error:
        cause = (str(error) or type(error).__name__).partition("\n")[0]
        for pattern, remedy in REMEDIES.items():
            if re.search(pattern, f"{type(error).__name__}: {cause}"):
                return without_secrets(f"Prefect at {url} cannot be used: {cause}. {remedy}{proxy_hint(url)}")
        advice = f"Start it, or leave that address unset.{proxy_hint(url)}"
        return without_secrets(f"No Prefect server answers at {url} ({cause}). {advice}")
    return None


def answers(url: str, seconds: float = 10) -> bool:
    """Whether a server of our own, on loopback, is up."""
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=seconds).close()
    except (OSError, ValueError):
        return False
    return True


def _start_temporary(workspace: Workspace) -> tuple[subprocess.Popen[bytes], str]:
    """As Prefect would start its own, except that this one cannot outlive a killed run or lose a race for its port."""
    env = {"PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1", "PREFECT__SERVER_FINAL": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn omits this for an inherited socket
        app = ["--factory", APP, "--log-level", "error", "--lifespan", "on"]
        command = ["-m", "uvicorn", "--fd", str(listener.fileno()), *app]
        server = spawn_python(command, workspace.logs / "prefect.log", env, [listener.fileno()])
        return server, f"http://127.0.0.1:{listener.getsockname()[1]}/api"


def _await(server: subprocess.Popen[bytes], url: str, workspace: Workspace) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not answers(f"{url}/health"):
        if server.poll() is not None or time.monotonic() > deadline:
            raise RunError(f"Prefect's temporary server did not start:\n{log_tail(workspace.logs / 'prefect.log')}")
        time.sleep(0.1)


def _flush() -> None:
    """Task states travel as events, which a server that stopped first would never see."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # In a thread, as Prefect would only return a coroutine if our caller has an event loop running, as notebooks do.
    with ThreadPoolExecutor(1) as thread:
        for worker in (EventsWorker, APILogWorker):
            thread.submit(worker.drain_all, timeout=10).result()
