"""Real servers on loopback."""

import socket
import sys

import httpx

from halograph.flows.services.prefect_server import answers
from support.cli import Command, wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class PrefectServer(Command):
    def __init__(self, home):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/api"
        app = ["--factory", "prefect.server.api.server:create_app", "--log-level", "critical"]
        env = {"PREFECT_HOME": str(home), "PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1"}
        env |= {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
        super().__init__("-m", "uvicorn", "--host", "127.0.0.1", "--port", port, *app, env=env, program=sys.executable)
        wait_until(lambda: answers(f"{self.url}/health"), 240)

    def flow_run(self, flow_run_id):
        return httpx.get(f"{self.url}/flow_runs/{flow_run_id}").raise_for_status().json()

    def tasks(self, flow_run_id):
        """(name, state) of each task run, in the order they started."""
        query = {"flow_runs": {"id": {"any_": [flow_run_id]}}, "sort": "EXPECTED_START_TIME_ASC"}
        found = httpx.post(f"{self.url}/task_runs/filter", json=query).raise_for_status().json()
        return [(task["name"], task["state_name"]) for task in found]
